import copy
import itertools
import json
import os
import pickle
from xml.etree import ElementTree

import numpy as np
import pinfold
import pytest
from conftest import GPU_HOST, ROOT, command, cpu_set

SMALL = "pack:2 numa:1 core:4 pu:1"


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        ({"tasks": 3}, "-n 3"),
        ({"tasks": np.int64(2), "cores": 4, "smt": None}, "-n 2 -c 4"),
        ({"gpus": 1, "nics": 1, "roles": {"loader": 1}}, "--gpus 1 --nics 1 --role loader=1"),
        ({"tasks": 2, "within": {9, 3, 10, 4}}, "-n 2 --within 3-4,9-10"),
        ({"within": range(8), "reserve": 0}, "--within 0-7 --reserve 0"),
        ({"within": [5], "reserve": np.arange(2)}, "--within 5 --reserve 0-1"),
        ({"cpu_list": [3, 1]}, "--cpu-list 3 --cpu-list 1"),
        ({"cpu_list": [{0, 1}, "core:9", 4]}, "--cpu-list 0-1 --cpu-list core:9 --cpu-list 4"),
        (
            {"tasks": 2, "mem_policy": "bind", "node_list": [1, {0, 1}]},
            "-n 2 --mem-policy bind --node-list 1 --node-list 0-1",
        ),
        ({"memory": "1G", "mem_policy": "bind"}, "--memory 1G --mem-policy bind"),
        ({"memory": 2**30}, "--memory 1G"),
        ({"memory": 2.0**30}, "--memory 1G"),
        ({"cpus": 3, "whole_cores": True}, "--cpus 3 --whole-cores"),
    ],
)
def test_keywords_plan_as_the_commands_flags(keywords, flags):
    plan = pinfold.plan(GPU_HOST, **keywords)
    asked = ["plan", "-t", GPU_HOST, *flags.split()]
    tasks = json.loads(command(*asked, "--format", "json"))["tasks"]
    assert json.loads(plan.to_json())["tasks"] == tasks
    assert f"{plan}\n" == command(*asked)
    for task, expected in zip(plan.tasks, tasks, strict=True):
        assert (task.rank, task.cpus) == (expected["rank"], cpu_set(expected["cpus"]))
        assert task.nodes == cpu_set(expected["memory"]["nodes"])
        assert task.mem_policy == expected["memory"]["policy"]
        assert task.gpus + task.nics == [device["pci"] for device in expected["devices"]]
        roles = expected.get("roles", {})
        assert task.roles == {name: cpu_set(cpus) for name, cpus in roles.items()}
    assert pinfold.plan(GPU_HOST, **plan.job) == plan


def list_in_itself():
    inside = []
    inside.append(inside)
    return inside


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"core": 2}, 'unknown key "core"; the nearest is "cores"'),
        ({"tasks": 0}, "`tasks` must be from 1"),
        ({"tasks": -1}, "`tasks`: .*-1"),
        ({"tasks": True}, "`tasks`: .*boolean"),
        ({"tasks": 1.5}, "`tasks`: expected a whole number"),
        ({"tasks": 2**70}, "`tasks`: it is too large"),
        ({"tasks": 2**200}, "`tasks`: it is too large"),
        ({"memory": float("nan")}, "`memory`: expected a whole number"),
        ({"memory": "lots"}, "`memory`: .*lots"),
        ({"cpus": {0, 1}}, "`cpus`: .*expected a whole number"),
        ({"within": {-1}}, "`within`"),
        ({"within": b"0"}, "`within`: a job cannot hold this bytes"),
        ({"within": object()}, "`within`: a job cannot hold this object"),
        ({"within": "package:7"}, "`within`"),
        ({"within": list_in_itself()}, "past the limit"),
        ({"within": itertools.count()}, "past the limit"),
    ],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(pinfold.Error, match=message) as caught:
        pinfold.plan(SMALL, **keywords)
    assert (type(caught.value), caught.value.kind) == (pinfold.Error, "invalid_input")


def test_a_refusal_has_its_numbers_and_pickles():
    with pytest.raises(pinfold.Refusal) as caught:
        pinfold.plan(SMALL, tasks=3, cores=4)
    refusal = caught.value
    assert (refusal.kind, refusal.reason) == ("does_not_fit", "too_few_cpus")
    assert [refusal.details[key] for key in ("tasks", "each", "available")] == [3, 4, 8]
    assert refusal.suggestions[:2] == [{"cores": 2}, {"tasks": 2}]
    for error in (refusal, pinfold.Error("text", "not_found")):
        back = pickle.loads(pickle.dumps(error))
        assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))


@pytest.mark.filterwarnings("ignore::pinfold.PlacementWarning")
@pytest.mark.parametrize(
    "job",
    [
        {"tasks": 5, "cores": 4},
        {"tasks": 3, "gpus": 2},
        {"memory": "2T"},
        {"arenas": {"budget": "2T", "per": "task"}},
    ],
)
def test_every_suggestion_fits(job):
    with pytest.raises(pinfold.Refusal) as caught:
        pinfold.plan(GPU_HOST, **job)
    assert caught.value.suggestions
    for change in caught.value.suggestions:
        assert pinfold.plan(GPU_HOST, **job | change).tasks


@pytest.mark.parametrize("source", sorted(ROOT.glob("fixtures/machines/*")), ids=lambda p: p.name)
def test_values_pickle_print_and_draw(source):
    machine = pinfold.topology(source)
    assert f"{machine}\n" == command("topo", "-t", source)
    for domains in (machine.cores, machine.packages):
        assert not domains or set().union(*domains) == machine.cpus
    plan = pinfold.plan(machine, tasks=2)
    for value in (machine, plan, plan.tasks[1]):
        back = pickle.loads(pickle.dumps(value))
        assert back == value == copy.deepcopy(value)
        assert (repr(back), str(back)) == (repr(value), str(value))
        assert back._repr_svg_() == value._repr_svg_()
        assert ElementTree.fromstring(value._repr_svg_()).tag.endswith("svg")
    assert len({*plan.tasks, *pickle.loads(pickle.dumps(plan.tasks))}) == 2


def test_this_machine_is_the_default():
    machine = pinfold.topology()
    assert machine.inherited_cpus == os.sched_getaffinity(0)
    assert pinfold.plan(bind="none").tasks[0].cpus == machine.inherited_cpus


def test_a_machines_parts():
    machine = pinfold.topology(GPU_HOST)
    assert machine.nodes == {0: cpu_set("0-7,16-23"), 1: cpu_set("8-15,24-31")}
    assert machine.select("gpu:3") == machine.nodes[1]
    assert machine.gpus == [f"0000:{bus}:00.0" for bus in ("13", "53", "93", "d3")]


@pytest.mark.parametrize(
    ("source", "kind"), [("no/such/file", "not_found"), ("core:x", "invalid_input")]
)
def test_a_bad_source(source, kind):
    with pytest.raises(pinfold.Error) as caught:
        pinfold.topology(source)
    assert caught.value.kind == kind


def test_notes_are_warnings_at_the_callers_line():
    with pytest.warns(pinfold.PlacementWarning) as caught:
        plan = pinfold.plan(SMALL, cores=6, require_one="package", best_effort=True)
    assert [(str(one.message), one.filename) for one in caught] == [(plan.notes[0], __file__)]


def test_the_settings_and_the_visible_gpus_count(tmp_path):
    (tmp_path / "config.toml").write_text('reserve = "core:8"')
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
    [task] = pinfold.plan(GPU_HOST, gpus=1).tasks
    assert (task.gpus, task.cpus) == (["0000:d3:00.0"], cpu_set("9-15,25-31"))


@pytest.mark.parametrize("call", [pinfold.plan, pinfold.pin_rank, pinfold.admit])
@pytest.mark.parametrize("reserve", ["core:99999", "all"])
def test_an_error_says_where_the_jobs_settings_are_set(tmp_path, call, reserve):
    (tmp_path / "config.toml").write_text(f'reserve = "{reserve}"')
    with pytest.raises(pinfold.Error) as caught:
        call(cpus=1)
    assert str(caught.value).endswith(f'"{reserve}" is set in {tmp_path}/config.toml:1')
    with pytest.raises(pinfold.Refusal) as caught:
        call(cpus=60000, reserve="core:0")
    assert "set in" not in str(caught.value)


def test_a_missing_machine_is_reported_with_its_setting():
    os.environ.update(PINFOLD_BACKEND="sim", PINFOLD_TOPOLOGY="missing.xml")
    with pytest.raises(pinfold.Error, match="is set in PINFOLD_TOPOLOGY"):
        pinfold.topology()


def test_the_tasks_of_a_plan_pickle_it_once():
    plan = pinfold.plan("core:256 pu:1", tasks=256)
    assert len(pickle.dumps(plan.tasks)) < 4 * len(pickle.dumps(plan))
