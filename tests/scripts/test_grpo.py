from itertools import islice

import numpy as np

from jaxmind import LLM
from scripts import grpo
from tests.support.checkpoints import SMALL, VOCAB, random_prompts


def test_a_few_steps_raise_the_reward(tiny):
    def share_of_low_tokens(completion):
        return np.mean(np.array(completion.token_ids) < VOCAB // 3)

    config, params = tiny().config, tiny().params()
    llm, prompts = LLM.from_params(config, params, **SMALL), random_prompts(3, 5, 4, 4)
    run = grpo.train(llm, config, {}, params, prompts, share_of_low_tokens, 0.03)
    rewards = list(islice(run, 12))
    assert llm.weight_version == 12
    assert rewards[0] < 0.45 and rewards[-1] > 0.6
