"""Checks that the benchmarks run. Their figures are not checked here."""

from benchmarks import __main__ as bench
from benchmarks import generation, reasoning
from cosmos_ref.checkpoint.source import EMBEDDED


def test_it_fills_its_tables(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(generation, "measure_gemm", lambda _, rates: rates.append(1e12))
    monkeypatch.setattr(reasoning, "LENGTHS", [2, 5, 3])
    work = generation._work
    monkeypatch.setattr(generation, "_work", lambda given: [*work(given)][-2:])
    arguments = ["--checkpoint", EMBEDDED / "tiny-edge", "--folder", tmp_path, "--rounds", 1]
    bench.main([*map(str, arguments), "--only", "generation", "reasoning", "keys"])
    assert sum("(target " in line for line in capsys.readouterr().out.splitlines()) == 5
