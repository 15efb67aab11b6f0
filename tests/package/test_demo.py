import re

import numpy as np
import pytest
from support import DEMO_TEXT

from paddle_moe.__main__ import main
from paddle_moe.demo.text import Corpus, read_text


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_model_beats_the_bigram_model(tmp_path, capsys, device):
    path = tmp_path / "text.txt"
    path.write_text(DEMO_TEXT, "utf-8")
    assert main(["demo", "--text", str(path), "--steps", "80"]) == 0
    report = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"held-out (\d\.\d+)", report)]
    bigram = float(re.search(r"bigram model gets (\S+)", report)[1])
    assert losses[-1] < bigram < losses[0]
    assert len(re.findall(r"block \d:( +\d+%){8}", report)) == 2
    assert "Sample" in report
    assert (tmp_path / "routing.png").read_bytes().startswith(b"\x89PNG")


def test_an_untrained_model_fails_on_the_default_text(capsys):
    assert main(["demo", "--steps", "1", "--picture", "no/such/folder.png"]) == 1
    assert re.search("No picture of the routing.*does not beat", capsys.readouterr().out, re.S)


def test_the_bigram_loss_of_a_coin_is_log_two():
    corpus = Corpus.from_text("aabb" * 50_000)
    assert corpus.bigram_loss(corpus.held_out[None]) == pytest.approx(np.log(2), rel=1e-3)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text(DEMO_TEXT, encoding, newline=newline)
    assert read_text(path) == DEMO_TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"short", "it has 5 bytes"),
        (DEMO_TEXT.encode("utf-16"), "not UTF-8"),
        (DEMO_TEXT.encode("cp1252"), "not UTF-8"),
        (("plain " * 500).encode("utf-16-le"), "NUL bytes"),
    ],
    ids=["missing", "short", "utf-16", "cp1252", "utf-16 without a mark"],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, capsys, content, cause):
    path = tmp_path / "text.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        main(["demo", "--text", str(path)])
    assert re.search(f"text.txt.*{cause}", capsys.readouterr().err)
