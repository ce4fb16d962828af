"""Qwen3.5 checkpoints with an MTP head. transformers drops the head, so the reference is put
together from its parts: a text model of one attention layer, behind two norms and a matrix."""

import copy
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import HYBRID, VOCAB, Checkpoint, save_random

MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
# The pattern: each token most likely follows from the one LAG places before it. A run of tokens
# comes back only after LAG * len(ALPHABET) of them, so looking one up is no use.
ALPHABET = np.arange(5, VOCAB, 20)
LAG = 4
_LIKELY = 0.5  # The rest is spread over the alphabet.


class ReferenceHead:
    def __init__(self, model):
        import torch

        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body, size = type(model.model)(config).eval(), config.hidden_size
        del self.body.embed_tokens
        # The body now has all of the head's tensors, under their published names.
        self.body.fc = torch.nn.Linear(2 * size, size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            setattr(self.body, name, type(self.body.norm)(size, config.rms_norm_eps))

    def __call__(self, embedded, hidden):
        import torch

        body = self.body
        inputs = body.pre_fc_norm_embedding(embedded), body.pre_fc_norm_hidden(hidden)
        return body(inputs_embeds=body.fc(torch.cat(inputs, -1)), use_cache=False).last_hidden_state

    def tensors(self, *, stacked=False):
        """Under the published names. Those checkpoints have a tensor for each expert."""
        tensors = {}
        for name, weight in self.body.named_parameters("mtp"):
            array = weight.detach().numpy().copy()
            experts, _, parts = name.rpartition(".")
            if stacked or not experts.endswith(".experts"):
                tensors[name] = array
                continue
            parts = parts.removesuffix("_proj").split("_")
            for i, expert in enumerate(array):
                for part, matrix in zip(parts, np.split(expert, len(parts)), strict=True):
                    tensors[f"{experts}.{i}.{part}_proj.weight"] = matrix
        return tensors


@dataclass
class WithHead(Checkpoint):
    head: ReferenceHead

    def head_logits(self, tokens):
        """Row i is for token i + 2."""
        import torch

        ids, text = torch.tensor([tokens]), self.model.model
        output = self.head(text.embed_tokens(ids[:, 1:]), text(ids[:, :-1]).last_hidden_state)
        return self.model.lm_head(output)[0].detach().numpy()

    def draft_logits(self, tokens, count):
        """For each of the greedy drafts that follow these tokens."""
        import torch

        ids, rows = torch.tensor([tokens]), []
        hidden = self.model.model(ids[:, :-1]).last_hidden_state
        for _ in range(count):
            last = self.head(self.model.model.embed_tokens(ids[:, 1:]), hidden)[:, -1:]
            rows.append(self.model.lm_head(last))
            ids, hidden = torch.cat([ids, rows[-1].argmax(-1)], 1), torch.cat([hidden, last], 1)
        return torch.cat(rows, 1)[0].detach().numpy()


def random_head(checkpoint, seed=0):
    import torch

    torch.manual_seed(seed)
    head = ReferenceHead(checkpoint.model)
    for weight in head.body.parameters():
        weight.data.normal_(0, 0.2 if weight.ndim == 1 else 1.4 / weight.shape[-1] ** 0.5)
    return head


def add_head(checkpoint, folder, head=None, *, prefix="", stacked=False):
    head = head or random_head(checkpoint)
    path = checkpoint.copy(folder) / "model.safetensors"
    own = {prefix + name: array for name, array in head.tensors(stacked=stacked).items()}
    save_file(load_file(path) | own, path)
    return WithHead(folder, checkpoint.model, head)


def pattern_prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.choice(ALPHABET, length).tolist() for length in lengths]


def save_trained(folder, steps=220, seed=0, **changes):
    """A model and its head, trained on random tokens against the pattern's probabilities. The head
    learns to draft from the model's output, and then from its own."""
    import torch

    shape = HYBRID | {"num_hidden_layers": 2, "layer_types": HYBRID["layer_types"][:2]} | changes
    rope = {"partial_rotary_factor": 16 / shape.get("head_dim", 16), "mrope_section": [4, 2, 2]}
    shape["rope_parameters"] = HYBRID["rope_parameters"] | rope
    checkpoint = save_random(folder / "random", "qwen3_5_text", 0.1, **shape)
    torch.manual_seed(seed)
    model, head = checkpoint.model, ReferenceHead(checkpoint.model)
    # transformers' DeltaNet is slow to differentiate on a CPU, so it stays random.
    for frozen in (model.model.embed_tokens, model.model.layers[0]):
        frozen.requires_grad_(False)
    # With sharp scores, and a part that all tokens share, attention soon learns to go by distance.
    model.model.embed_tokens.weight.data.normal_().add_(torch.randn(model.config.hidden_size))
    for layer in (model.model.layers[1], head.body.layers[0]):
        layer.self_attn.q_norm.weight.data.fill_(1)
    alphabet = torch.tensor(ALPHABET)
    labels = torch.zeros(VOCAB, VOCAB)
    labels[:, alphabet] = (1 - _LIKELY) / len(alphabet)
    labels[alphabet, alphabet.roll(1)] += _LIKELY

    def loss(hidden, tokens, ahead):
        """`hidden` at position i is to predict token i + `ahead`."""
        logits = model.lm_head(hidden[:, LAG - ahead :])
        wanted = labels[tokens[:, : logits.shape[1]]]
        return -(logits.log_softmax(-1) * wanted).sum(-1).mean()

    optimizer = torch.optim.Adam([*model.parameters(), *head.body.parameters()], betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.015, total_steps=steps, cycle_momentum=False
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On matrices this small, more only wait for each other.
    # Among few tokens, attention finds the right one much sooner.
    for length in np.geomspace(7, 80, steps).astype(int):
        tokens = alphabet[torch.randint(len(alphabet), (256 // length, length))]
        embedded = model.model.embed_tokens(tokens)
        hidden = model.model(inputs_embeds=embedded, use_cache=False).last_hidden_state
        first = head(embedded[:, 1:], hidden[:, :-1].detach())
        second = head(embedded[:, 2:], first[:, :-1].detach())
        optimizer.zero_grad()
        sum(loss(x, tokens, i + 1) for i, x in enumerate([hidden, first, second])).backward()
        optimizer.step()
        schedule.step()
    torch.set_num_threads(threads)
    model.save_pretrained(checkpoint.folder)
    return add_head(checkpoint, folder / "trained", head)
