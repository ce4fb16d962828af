"""The exchange of one prompt that is its session's next turn.

A turn joins the conversation once it has been read to its end, unless another has begun since.
"""

from dataclasses import replace

from jaxmind.lmdeploy.conversation import Turn
from jaxmind.lmdeploy.exchange import Call, EncodedPrompt, Exchange
from jaxmind.lmdeploy.response import Response


class ChatExchange(Exchange):
    _turn: Turn
    _reply: Response | None = None

    def _encode(self, call: Call) -> EncodedPrompt:
        session = call.session
        assert session
        session.prompt, session.response = call.prompt, None
        self._turn = turn = session.conversation.plan(session.history, call.prompt, call.variables)
        place = session.conversation.locate(turn)
        return EncodedPrompt(turn.tokens[place.step :], place, len(turn.tokens) - turn.kept)

    def _note(self, call: Call, response: Response) -> None:
        session, failed = call.session, response.finish_reason == "error"
        assert session
        reply = replace(response) if failed or not self._reply else self._reply.extend(response)
        self._reply, submitted = reply, self._open.get(0)
        running = session.running
        is_latest = not submitted or (running and running.state is submitted.state)
        if not response.finish_reason or not is_latest:
            return
        session.response, session.running = reply, None
        if submitted and not failed:
            # Other templates take the thought out of an earlier reply's text by themselves.
            has_headers = self._dispatcher.inputs.replies_have_headers
            session.history.append((call.prompt, reply.content if has_headers else reply.text))
            session.conversation.commit(self._turn, session.history, reply.token_ids)
