"""How two results are judged, and the Markdown that says so."""

from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from regression.compare import render
from regression.compare.cases import Case, Comparison, State, compare_results, md5
from regression.golden.record import Record
from regression.rerun.probe import ProbeResult

RECORD = Record(None, 0, {"weights": "w"}, {"logits": "l"}, {"ids": "a" * 32}, memory={"net": 100})


def passed(name="t.json", **fields):
    return ProbeResult(records={name: replace(RECORD, **fields)})


def comparison(*cases):
    return Comparison("`a`", "`b`", list(cases), False, [])


def case(base, head, name="t"):
    return Case(name, compare_results(base, base, head))


FAILED, SKIPPED = ProbeResult("failed", 0, "ValueError: x"), ProbeResult("skipped", 0, "no GPU")
TWO_OUTPUTS = passed(outputs=RECORD.outputs | {"image": "i"})
TWO_GOLDENS = ProbeResult(records=passed().records | passed("t@more.json").records)
BUDGETS = [passed(outputs={"resident bytes": str(n)}, memory={"net": n}) for n in (100, 50)]


@pytest.mark.parametrize(
    ("base", "head", "state", "status"),
    [
        (passed(), passed(), State.IDENTICAL, 0),
        (passed(), passed(outputs={"ids": "b"}), State.CHANGED, 1),
        (passed(), passed(stages={"logits": "other"}), State.CHANGED, 1),
        (passed(), passed(stages={}), State.LESS, 125),
        (passed(), passed(memory={}), State.LESS, 125),
        (TWO_GOLDENS, passed(), State.LESS, 125),
        (passed(), passed("renamed.json"), State.LESS, 125),
        (passed(), TWO_GOLDENS, State.MORE, 0),
        (passed(), TWO_OUTPUTS, State.MORE, 0),
        (TWO_OUTPUTS, passed(), State.CHANGED, 1),
        (TWO_OUTPUTS, passed(outputs={"ids": "i", "image": "a" * 32}), State.CHANGED, 1),
        (passed(media={"a.gif: loops": "0"}), passed(media={"a.gif: loops": "1"}), State.CHANGED, 1),
        (passed(stages={}), passed(), State.IDENTICAL, 0),
        (passed(), passed(inputs={"weights": "fewer"}, memory={"net": 99}), State.IDENTICAL, 0),
        (passed(), passed(memory={"net": 101}), State.IDENTICAL, 1),
        (
            passed(),
            passed(
                memory={"renamed": 100},
            ),
            State.IDENTICAL,
            0,
        ),
        (passed(), passed(outputs={"tokens": "a" * 32}), State.CHANGED, 1),
        (passed(), passed(outputs={"tokens": "b"}), State.CHANGED, 1),
        (passed("t@native@1.json"), passed("t@native@2.json", outputs={"ids": "b"}), State.CHANGED, 1),
        (*BUDGETS, State.PASSES, 0),
        (*BUDGETS[::-1], State.PASSES, 1),
        (passed(), FAILED, State.FAILS, 1),
        (None, FAILED, State.FAILS, 1),
        (FAILED, FAILED, State.FAILS_ALIKE, 0),
        (FAILED, replace(FAILED, message="KeyError"), State.FAILS_OTHERWISE, 1),
        (FAILED, passed(), State.FIXED, 0),
        (replace(FAILED, records=passed().records), passed(outputs={"ids": "b"}), State.CHANGED, 1),
        (replace(FAILED, records=passed().records), FAILED, State.LESS, 125),
        (passed(), SKIPPED, State.LESS, 125),
        (SKIPPED, passed(), State.SKIPPED, 0),
        (None, SKIPPED, State.SKIPPED, 0),
        (passed(), None, State.LESS, 125),
        (SKIPPED, None, State.REMOVED, 0),
        (None, passed(), State.NEW, 0),
    ],
)
def test_each_outcome(base, head, state, status):
    judged = case(base, head)
    assert judged.written.state is state
    assert comparison(judged, case(passed(), passed())).status == status
    assert state in render(comparison(judged))
    assert state is not State.IDENTICAL or md5(base) == md5(head)


def test_nothing_compared_and_a_base_that_drifts_are_no_pass():
    assert comparison().status == comparison(case(FAILED, FAILED), case(SKIPPED, SKIPPED)).status == 125
    for again in (passed(outputs={"ids": "b"}), FAILED, None):
        assert comparison(Case("t", compare_results(passed(), again, passed())), case(passed(), passed())).status == 125


def test_what_only_one_side_has_is_named():
    def text(base, head):
        return render(comparison(case(base, head)))

    assert "only head has the output 'image'" in text(passed(), TWO_OUTPUTS).partition("Not covered")[2]
    assert "output 'image': i -> absent" in text(TWO_OUTPUTS, passed()).partition("Differences")[2]
    assert "only base has the golden 't@more'" in text(TWO_GOLDENS, passed()).partition("Head checks less")[2]


@pytest.mark.parametrize("name", ["a|b", r"a\|b", "`x` | ``", "<img src=x> **b** [l](u) @someone", "a\n# b\n```"])
def test_names_and_messages_stay_text(name):
    failure = ProbeResult("failed", 0, name)
    cases = case(passed(), failure, name), case(passed(), passed(memory={name: 1}, keys={name: "x"}), name)
    tokens = MarkdownIt("commonmark").enable("table").parse(render(comparison(*cases, case(failure, passed(), name))))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    cells = [tokens[i + 1].children for i, token in enumerate(tokens) if token.type == "td_open"]
    assert [cell[0].content for cell in cells[:18:6]] == [name.replace("\n", r"\n")] * 3
    assert [token.content for token in tokens if token.type == "fence"] == [f"{name}\n"]
