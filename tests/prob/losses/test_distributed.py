"""BMC on two gloo processes, on loopback, against one process with both their batches."""

import os
import subprocess
import sys

import torch

from bpd_prob.losses import BMCLoss

# Each step's share of the rows for rank 0: equal, unequal, and none at all.
CUTS = (6, 9, 0)
WORKER = """
import sys
import torch
import torch.distributed as dist
from bpd_prob.losses import BMCLoss

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
loss, results = BMCLoss(memory=32, reduction="sum"), []
for pred, target, cut in torch.load(f"{folder}/steps.pt"):
    pred.requires_grad_()
    value = loss(pred, target, (torch.arange(len(pred)) >= cut) == rank)
    results.append([value.detach(), *torch.autograd.grad(value, (pred, *loss.parameters()))])
if rank == 0:
    loss.eval()(pred, target)
torch.save((results, loss.state_dict()), f"{folder}/{rank}.pt")
dist.destroy_process_group()
"""


def test_two_ranks_equal_one_process(tmp_path):
    generator = torch.Generator().manual_seed(0)
    steps = [(*(t.clone() for t in torch.randn(2, 12, 2, generator=generator)), c) for c in CUTS]
    torch.save(steps, tmp_path / "steps.pt")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, str(rank), str(tmp_path)], env=env)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    loss = BMCLoss(memory=32, reduction="sum")
    for step, (pred, target, _) in enumerate(steps):
        value = loss(pred.requires_grad_(), target)
        expected = [value, *torch.autograd.grad(value, (pred, *loss.parameters()))]
        found = [a + b for a, b in zip(ranks[0][0][step], ranks[1][0][step], strict=True)]
        torch.testing.assert_close(found, expected)
    # Rank 0 alone ran a validation batch, and so has a calibration.
    assert [len(state.pop("calibration")) > 0 for _, state in ranks] == [True, False]
    for _, state in ranks:
        torch.testing.assert_close(
            state | {"calibration": torch.empty(0).long()}, loss.state_dict()
        )
