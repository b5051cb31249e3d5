"""What a record refuses and shows of a value, and what a verdict says of two records."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from regression.golden.record import FORMAT, DamagedGolden, Record, flaws, summarize
from regression.golden.verdict import MAX_MEMORY_LINES, Kind, judge
from regression.trace import stage, tracing

RECORD = Record(1, 0, {}, {}, {"x": "a"})


@pytest.mark.parametrize("make", [list, tuple, torch.tensor, np.array, lambda x: dict(enumerate(x))])
@pytest.mark.parametrize(
    ("numbers", "flaw"),
    [([], "empty"), ([3], None), ([3, 3], "constant"), ([3, 4], None), ([3, 3, 4], None), ([1, float("nan")], "NaN")],
)
def test_the_flaws_of_an_output(make, numbers, flaw):
    assert [line.split()[-1] for line in flaws("x", make(numbers))] == ([flaw] if flaw else [])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (torch.tensor(7), "int64 [] 7"),
        (torch.tensor([0.1]), "float32 [1] 0.100000001"),
        (torch.tensor([[1], [2]]), "int64 [2, 1] 1 2"),
        (torch.ones(0, 2), "float32 [0, 2]"),
        ({"a": "b", "c": 2}, "2 items: 'b', 2"),
    ],
)
def test_a_preview_of_a_small_value_shows_all_of_it(value, text):
    assert summarize(value) == text


def test_a_preview_of_a_large_tensor_is_spread_from_end_to_end():
    shown = [int(word) for word in summarize(torch.arange(1000)).split()[2:]]
    assert (shown[0], shown[-1]) == (0, 999) and np.ptp(np.diff(shown)) <= 1


@pytest.mark.parametrize(("then", "now"), [(None, 1), (1, None), (1, 2)])
def test_a_change_of_arithmetic_is_named(then, now):
    verdict = judge(replace(RECORD, portable=then), replace(RECORD, portable=now, outputs={"x": "b"}))
    names = {None: "native", 1: "portable version 1", 2: "portable version 2"}
    assert verdict.kind is Kind.ENVIRONMENT and f"arithmetic: {names[then]} -> {names[now]}" in str(verdict)


def test_a_failure_lists_the_largest_changes_in_memory():
    then = replace(RECORD, memory={"same": 5, "gone": 2000})
    grown = {f"m{size}": size for size in range(1, MAX_MEMORY_LINES + 3)}
    now = replace(RECORD, outputs={"x": "b"}, memory={"same": 5} | grown)
    lines = [line.strip() for line in str(judge(then, now)).splitlines() if "memory of" in line]
    largest = [f"memory of m{size}: +{size} bytes" for size in range(MAX_MEMORY_LINES + 2, 3, -1)]
    assert lines == ["memory of gone: -2,000 bytes", *largest]


def test_repeats_of_a_stage_are_numbered_and_then_folded_into_doubling_blocks():
    def stages(values):
        with tracing() as trace:
            for value in values:
                stage("s", value)
        return trace.stages

    names = ["s", *(f"s #{step}" for step in range(2, 65)), "s #65-128", "s #129-256"]
    assert list(stages(range(128))) == names[:-1] and list(stages(range(129))) == list(stages(range(256))) == names
    assert stages([*range(64), -1, *range(65, 128)])["s #65-128"] != stages(range(128))["s #65-128"]


@pytest.mark.parametrize(("version", "advice"), [(1, "record it again"), (FORMAT + 1, "upgrade")])
def test_a_golden_of_another_format_gets_advice(version, advice):
    with pytest.raises(DamagedGolden, match=f"format {version}, .*; {advice}$"):
        Record.loads(json.dumps(json.loads(RECORD.dumps()) | {"format": version}))
