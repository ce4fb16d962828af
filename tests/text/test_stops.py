import random

import pytest

from jaxmind.text.stops import StopScanner
from jaxmind.text.transcript import Transcript


def test_the_scanner_agrees_with_a_search_of_the_whole_text():
    rng = random.Random(0)
    for _ in range(1000):
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 7))) for _ in range(3)]
        scanner, text = StopScanner(stops), ""
        while not scanner.matched:
            old, armed = len(text), rng.random() < 0.4
            text += "".join(rng.choices("aabbc", k=rng.randint(0, 4)))
            scanner.push(text[old:], armed=armed)
            pairs = [(at, stop) for at in range(len(text)) for stop in sorted(stops, key=len)]
            whole = [(at, s) for at, s in pairs if text.startswith(s, at) and at + len(s) > old]
            begun = [(at, None) for at, s in pairs if s.startswith(text[at:]) and s != text[at:]]
            expected = [*(whole if armed else []), *begun, (len(text), None)][0]
            assert (scanner.safe, scanner.matched) == expected, (stops, text)


class CountedStop(str):
    """Counts the characters that are compared with it."""

    compared = 0

    def __getitem__(self, index):
        part = super().__getitem__(index)
        CountedStop.compared += len(part)
        return part

    def __contains__(self, part):
        CountedStop.compared += len(self)
        return super().__contains__(part)

    def startswith(self, prefix, *bounds):
        CountedStop.compared += len(prefix)
        return super().startswith(prefix, *bounds)


@pytest.mark.parametrize("unit", ["a", "a" * 299 + "b", "a\0"], ids=["held", "broken", "special"])
def test_a_long_partial_match_takes_linear_work(unit, monkeypatch):
    monkeypatch.setattr(CountedStop, "compared", 0)
    stops = [CountedStop("a" * cut + "X" + "a" * (399 - cut)) for cut in (0, 1, 200, 399)]
    written = unit * (1200 // len(unit))

    def decode(ids):
        return "".join(chr(token) for token in ids if token)

    transcript = Transcript(decode, [], stops, {0: "<s>"})
    transcript.push(list(written.encode()))
    transcript.close()
    assert (transcript.take(), transcript.stop) == (written.replace("\0", ""), None)
    assert CountedStop.compared < 10 * len(stops) * len(written)
