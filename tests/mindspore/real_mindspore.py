"""Answers questions with the real MindSpore, under its own interpreter: `python -m` this, QUESTIONS, ANSWERS.

A question is the name of one of the functions here, then its arguments. Both files are pickled lists.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

os.environ.setdefault("GLOG_v", "4")

import mindspore
from mindspore.parallel import Layout, _tensor

from tests.mindspore import oracle


def operator_lists(source, target, dev_list, alltoall):
    """Each rank's list, or None where MindSpore raises."""
    mindspore.set_auto_parallel_context(enable_alltoall=alltoall)
    ends = [_tensor._expand_layout(*end) for end in (source, target)]
    lists = dict.fromkeys(dev_list)
    for rank in dev_list:
        try:
            lists[rank] = _tensor._transform_tensor_by_layout(*ends, dev_list, rank, alltoall)
        except RuntimeError:
            continue
    return lists


def applies_rightly(source, target, dev_list, lists):
    """Whether the operators of MindSpore's checkpoint converter, which lacks AlltoAll, give the target."""
    held = oracle.shards(source, dev_list)
    for step in zip(*lists.values()):
        held = {
            rank: _tensor._apply_operator(name)(
                [held[member] for member in ints[:-1]] if name == "AllConcat" else held[rank], (name, ints)
            )
            for rank, (name, ints) in zip(lists, step)
        }
    return oracle.same_shards(held, oracle.shards(target, dev_list))


def optimizer_layout(matrix, tensor_map, shape, step, size):
    size = _tensor._extract_layout_item([matrix, tensor_map, [], 0, step, size])[3]
    return _tensor._construct_tensor_layout_for_opt_shard(matrix, tensor_map, step, size, shape)


def layout_object(matrix, names, ranks, tensor_map):
    return Layout(matrix, names, ranks)(*tensor_map).to_dict()


def isolated(name, *arguments):
    """The answer from a forked child, or None: the planner keeps state between calls, and can crash."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            with open(writer, "wb") as pipe:
                pipe.write(pickle.dumps(globals()[name](*arguments)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(answer) if answer else None


if __name__ == "__main__":
    questions, answers = map(Path, sys.argv[1:])
    answers.write_bytes(pickle.dumps([isolated(*asked) for asked in pickle.loads(questions.read_bytes())]))
