"""Training under FSDP2 stops on four ranks, and goes on from the converted checkpoint on three."""

from contextlib import closing

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from redist.checkpoint import convert
from tests.torch.pool import Pool, device_mesh


def started(mesh, lr):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=lr)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.linspace(-1, 1, 15).view(3, 5)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def save(folder):
    model, optimizer = started(device_mesh((4,)), 0.1)
    train(model, optimizer, 2)
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer))), checkpoint_id=folder / "dcp")
    for kind, owner in (("model", model), ("optim", optimizer)):
        torch.save(owner.state_dict(), folder / f"per-rank/{kind}_world_size_4_rank_{dist.get_rank()}.pt")


def resume(folder, nested):
    mesh = device_mesh((3,))
    if dist.get_rank() == 3:
        return None
    model, optimizer = started(mesh, 99.0)
    weights, moments = get_state_dict(model, optimizer)
    state = ({"model": weights} if nested else weights) | {"optim": moments}
    dcp.load(state, checkpoint_id=folder, process_group=mesh.get_group())
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state["optim"])
    train(model, optimizer, 2)
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def test_training_resumes_on_three_ranks_with_its_optimizer(tmp_path):
    model, optimizer = started(None, 0.1)
    train(model, optimizer, 4)
    (tmp_path / "per-rank").mkdir()
    with closing(Pool(4)) as pool:
        pool.run(save, tmp_path)
        for source in ("dcp", "per-rank"):
            convert(tmp_path / source, output := tmp_path / f"{source}-converted", to="dcp")
            for found in pool.run(resume, output, source == "dcp")[:3]:
                torch.testing.assert_close(found, dict(model.state_dict()))
