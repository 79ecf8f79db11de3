"""Fuzzes the HLO reader and its passes with atheris: python -m tests.fuzz.hlo [flags of libFuzzer]."""

import os
import random
import re
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz import readers

with atheris.instrument_imports(include=["redist.hlo"]):
    from redist import hlo

SAMPLES = Path(__file__).resolve().parents[1] / "hlo"
ODD_WORDS = [b"", b"0", b"1", b"2", b"-1", b"99", b"4294967296", b"token", b"pred", b"()", b"f32[]", b"..."]


def target(data):
    module = hlo.parse(data.decode(errors="surrogateescape"))
    report = hlo.audit(module)
    assert 0 <= report.saving <= report.seconds * (1 + 1e-9), "it claims more time than there is"
    assert str(report) and report.to_dict()
    for result in (module, hlo.simplify(module), hlo.replicate_unreduced(module)):
        str(result)


def mutated(data, most, seed):
    """Changed bytes seldom get past the parser, so most changes put one word in the place of a like one."""
    draw, words = random.Random(seed), re.findall(rb"%?[\w.\-]+|\W", data)
    places = [n for n, word in enumerate(words) if re.search(rb"\w", word)]
    if not places or draw.random() < 0.15:
        return atheris.Mutate(data, most)
    old = words[place := draw.choice(places)]
    alike = [
        words[n]
        for n in places
        if (words[n][:1] == b"%", words[n].isdigit()) == (old[:1] == b"%", old.isdigit())
    ]
    words[place] = draw.choice(alike if draw.random() < 0.7 else ODD_WORDS)
    return b"".join(words)[:most]


def main(*flags):
    texts = [path.read_bytes() for path in sorted(SAMPLES.glob("*/*.hlo"))]
    bare = [re.sub(rb", (metadata|backend_config)=.*", b"", text) for text in texts]
    readers.mutated = mutated
    with tempfile.TemporaryDirectory() as scratch:
        (found := Path(scratch, "found")).mkdir()
        if not os.fork():  # libFuzzer ends its process without returning
            readers.fuzz(target, [text for text in texts + bare if len(text) < 5000], flags, found)
        return int(bool(os.wait()[1] or any(found.iterdir())))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
