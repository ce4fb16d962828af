import signal

import pytest

from jaxmind import GenerationConfig
from tests.support.turbomind import held, steps_of

# Printable, so that a reply's text tokenizes back to the tokens that were drawn.
LETTERS = {"type": "regex_schema", "regex_schema": "[a-c]{6}"}
THOUGHT = {"type": "regex_schema", "regex_schema": "[a-c]{2}>[a-c]{3}"}
SHORT = GenerationConfig(response_format=LETTERS)
LONG = GenerationConfig(max_new_tokens=60, ignore_eos=True)


def rendered(pipe, history):
    """transformers' ids for the whole history, up to its last reply."""
    messages = [
        {"role": role, "content": text}
        for turn in history
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    encoded = pipe.tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
    return encoded["input_ids"]


def assert_same_as_a_fresh_run(pipe, session, config=SHORT):
    fresh = pipe(rendered(pipe, session.history), config)
    assert (fresh.text, fresh.input_token_len + 6) == (session.history[-1][1], session.step)


@pytest.mark.parametrize("style", ["keeps", "strips thinking", "moves the system prompt"])
def test_each_turn_is_the_templates_rendering_and_computes_only_what_differs(
    pipe, monkeypatch, style
):
    content = "m.content.split('>')[-1]" if style == "strips thinking" else "m.content"
    system = "{% if loop.last %}Obey. {% endif %}" if style == "moves the system prompt" else ""
    template = f"{{% for m in messages %}}[{{{{ m.role }}}}]{system}{{{{ {content} }}}}"
    monkeypatch.setattr(pipe.tokenizer, "chat_template", template + "{% endfor %}[assistant]")
    session, earlier, thinking = None, [], GenerationConfig(response_format=THOUGHT)
    for prompt in ("one", "two", "three"):
        with steps_of(pipe.engine) as steps:
            session = pipe.chat(prompt, session, thinking)
        response, ids = session.response, rendered(pipe, session.history)
        kept = max(size for size in range(len(earlier) + 1) if earlier[:size] == ids[:size])
        assert (kept == len(earlier)) == (style == "keeps" or not earlier)
        assert session.step == kept + response.input_token_len + response.generate_token_len
        assert steps[0][0][0] in (kept, kept - 1)
        assert session.history[-1] == (prompt, response.text)
        assert_same_as_a_fresh_run(pipe, session, thinking)
        earlier = ids + response.token_ids
    assert "USER:\nthree" in str(session)
    session.close()
    assert (session.step, session.history, pipe.engine.get_schedule_metrics().total_seqs) == (
        0,
        [],
        0,
    )


def test_the_stop_token_is_rewound_and_ids_need_no_template(pipe, tiny):
    ids = [3, 1, 4, 1, 5]
    reply = pipe(ids, GenerationConfig(max_new_tokens=4, ignore_eos=True)).token_ids
    session = pipe.chat(ids, gen_config=GenerationConfig(stop_token_ids=reply[-1:]))
    assert session.step == 8
    asked = GenerationConfig(max_new_tokens=5, ignore_eos=True)
    expected = pipe([*ids, *reply[:3], 9], asked).token_ids
    assert pipe.chat([9], session, asked).response.token_ids == expected
    assert "cannot mix" in pipe.chat("text", session).response.error_message


def test_an_edited_history_is_recomputed_from_the_change(pipe):
    session = pipe.chat("two", pipe.chat("one", gen_config=SHORT), SHORT)
    session.history[1] = ("two", "changed")
    pipe.chat("three", session, SHORT)
    assert_same_as_a_fresh_run(pipe, session)
    kept = f"_[user]one\n[assistant]{session.history[0][1]}\n[user]two\n[assistant]"
    assert session.response.input_token_len == session.step - 6 - len(kept)


def test_text_that_shared_a_token_with_a_stop_word_stays_in_the_chat(pipe):
    choice = {"type": "choice", "choice": ["aEN", "aE"]}
    lone_e = pipe.tokenizer.convert_tokens_to_ids("E")
    cut = GenerationConfig(response_format=choice, stop_words=["N"], bad_token_ids=[lone_e])
    session = pipe.chat("one", gen_config=cut)
    assert (session.response.text, len(session.response.token_ids)) == ("aE", 1)
    assert_same_as_a_fresh_run(pipe, pipe.chat("two", session, SHORT))


def test_a_streamed_turn_counts_once_it_has_been_read(pipe):
    session = pipe.session()
    text = "".join(part.text for part in pipe.chat("one", session, SHORT, stream_response=True))
    assert session.history == [("one", text)]

    unfinished = pipe.chat("never mind", session, LONG, stream_response=True)
    next(unfinished)
    assert pipe.chat("x" * 200, session).response.finish_reason == "error"
    pipe.chat("two", session, SHORT)
    list(unfinished)
    assert [prompt for prompt, _ in session.history] == ["one", "two"]
    assert_same_as_a_fresh_run(pipe, session)


@pytest.mark.parametrize("after", [0, 5])
def test_an_aborted_turn_keeps_what_it_has(pipe, after):
    session = pipe.session()
    with held(pipe.engine, after) as reached:
        stream = pipe.chat("one", session, LONG, stream_response=True)
        reached()
        session.abort()
    assert list(stream)[-1].finish_reason == session.response.finish_reason == "abort"
    assert session.step == session.response.input_token_len + len(session.response.token_ids) < 60
    assert pipe.chat("two", session, SHORT).response.finish_reason == "stop"


def test_ctrl_c_before_a_turn_is_submitted_leaves_the_session_usable(pipe, monkeypatch):
    session, dispatcher = pipe.chat("one", gen_config=SHORT), pipe.engine.dispatcher
    begin_turn = dispatcher.begin_turn

    def interrupted(*arguments):
        state = begin_turn(*arguments)
        signal.raise_signal(signal.SIGINT)
        return state

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dispatcher, "begin_turn", interrupted)
        pipe.chat("never mind", session, LONG)
    assert_same_as_a_fresh_run(pipe, pipe.chat("two", session, SHORT))
    session.close()
