import json

import pytest

import redist
from redist.base import files
from redist.cli import main
from tests.problems import CORPUS, corpus, ends

PROBLEM = corpus("models")[0]
LINE = json.dumps(PROBLEM)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command, with `text` in the file `in.jsonl`."""
    monkeypatch.chdir(tmp_path)

    def call(*words, text=""):
        (tmp_path / "in.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main([*map(str, words)]), *capsys.readouterr()

    return call


def test_all_model_transitions_are_planned_and_verified(run):
    status, out, _ = run("plan", CORPUS / "models.jsonl", "--verify")
    assert status == 0 and "All 38 plans verified." in out and "muon-layers-to-owners" in out


def test_flags_give_one_problem(run):
    flags = ["--mesh", "dp=2,tp=4", "--shape", "8x16", "--source", "dp,_ sum(tp)", "--target", "x,_ on x=8"]
    status, out, _ = run("plan", *flags, "--dtype", "int8", "--json")
    saved = json.loads(out)
    assert (status, saved["shape"], saved["target"]["axes"]) == (0, [8, 16], ["x"])
    assert [step["op"] for step in saved["steps"]] == ["reduce_scatter"]


def test_saved_plans_verify_and_a_damaged_one_does_not(run):
    saved = list(map(json.loads, run("plan", CORPUS / "hard_cases.jsonl", "--json")[1].splitlines()))
    assert run("verify", "in.jsonl", text=json.dumps(saved))[0] == 0
    saved[1]["steps"] = []
    status, out, _ = run(
        "verify", "in.jsonl", "--json", "--cluster", "a100", text="\n".join(map(json.dumps, saved))
    )
    verdicts = list(map(json.loads, out.splitlines()))
    assert status == 1 and [v["name"] for v in verdicts if not v["ok"]] == [saved[1]["name"]]
    assert verdicts[1]["error"].startswith("in.jsonl:2: ") and verdicts[0]["seconds"] > 0


def test_a_whole_model_plan_verifies(run):
    plan = redist.plan_model({"weight": (*ends(PROBLEM), "int8")}, staging_limit=2**30)
    status, out, _ = run("verify", "in.jsonl", "--json", text=json.dumps(plan.to_dict()))
    assert (status, json.loads(out)["seconds"]) == (0, plan.cost.seconds)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(PROBLEM, indent=2),
        json.dumps([PROBLEM], indent=2),
        f"\ufeff\r\n{LINE}\r\n\r\n",
    ],
)
def test_files_as_people_save_them(run, text):
    assert run("plan", "in.jsonl", text=text) == run("plan", "in.jsonl", text=LINE)


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        (LINE[:-9], "broken JSON"),
        (LINE.replace('"tensor_map"', '"tensormap"', 1), "source: unknown key 'tensormap' (did you mean"),
        (LINE.replace('["tp"], []]', '["pp"], []]'), "source: tensor_map: unknown axis 'pp'"),
        (LINE.replace('["dp", "tp"]', '["dp", "dp"]', 1), "source: axes must be names that all differ"),
        (LINE.replace("bfloat16", "half"), "unknown dtype 'half'"),
        (LINE.replace("[8, 8]", "[8, 80000000]"), "source: the mesh has more than the limit"),
        (LINE.replace('{"name"', '{"format": 2, "name"'), "format 2 is newer"),
        (LINE.replace('{"name"', '{"dtype": "int8", "name"'), "the key 'dtype' appears twice"),
        ("42", "expected an object"),
        ("[" * 100_000, "the JSON is nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_gets_one_line_with_its_place(run, second_line, message):
    status, out, err = run("plan", "in.jsonl", "--json", text=f"{LINE}\n{second_line}\n")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"redist: in.jsonl:2: {message}")


def test_other_refusals(run, monkeypatch):
    assert "not UTF-8" in run("plan", "in.jsonl", text=LINE.encode("utf-16"))[2]
    assert "holds no problem" in run("plan", "in.jsonl")[2]
    assert "cannot read the file" in run("plan", "absent.json")[2]
    assert "a problem, not a plan" in run("verify", "in.jsonl", text=LINE)[2]
    assert "one or the other" in run("plan", "in.jsonl", "--mesh", "a=2")[2]
    monkeypatch.setitem(files.read_text.__kwdefaults__, "limit", 10)
    assert "over the limit" in run("plan", "in.jsonl", text=LINE)[2]


def test_names_cannot_steer_the_terminal(run):
    line = json.dumps(PROBLEM | {"name": "\x1b[2Jevil"})
    for text in (line, f"{line}\n{line}"):
        out = run("plan", "in.jsonl", text=text)[1]
        assert "\x1b" not in out and "\\x1b[2Jevil" in out
