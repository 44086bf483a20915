"""Trains a sharded model. With $MARKS, it overwrites the checkpoint in ckpt/ every ten steps.

The test watches that folder. An attempt that starts from nothing waits for the file `go` after its first
save, and never finishes its second.
"""

import hashlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, SAVE_EVERY = 30, 10
CHECKPOINT = Path("ckpt")
MARKS = os.environ.get("MARKS")
RANK = int(os.environ["RANK"])


class StallingPlanner(dcp.DefaultSavePlanner):
    """Stops for good with the rank's file open and partly written."""

    tensors = 0

    def resolve_data(self, item):
        self.tensors += item.tensor_data is not None
        if self.tensors == 6:
            Path(MARKS, "stalled").touch()
            time.sleep(3600)
        return super().resolve_data(item)


def state(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, "step": step}


def resume(model, optimizer):
    """Returns the number of steps that are done."""
    if not (MARKS and CHECKPOINT.exists()):
        return 0
    saved = state(model, optimizer, 0)
    dcp.load(saved, checkpoint_id=CHECKPOINT)
    set_state_dict(model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"])
    return saved["step"]


def save(model, optimizer, step, first_attempt):
    stalls = first_attempt and step == 2 * SAVE_EVERY and RANK == 1
    dcp.save(
        state(model, optimizer, step), checkpoint_id=CHECKPOINT, planner=StallingPlanner() if stalls else None
    )
    for name in [f"__{RANK}_0.distcp", *[".metadata"] * (RANK == 0)]:
        Path(MARKS, f"step-{step}", name).write_bytes((CHECKPOINT / name).read_bytes())
    while first_attempt and not Path(MARKS, "go").exists():
        time.sleep(0.2)


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters())
    done = resume(model, optimizer)
    for step in range(done + 1, STEPS + 1):
        batch = torch.randn(32, 256, generator=torch.Generator().manual_seed(2 * step + RANK))
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if MARKS and step % SAVE_EVERY == 0:
            save(model, optimizer, step, first_attempt=done == 0)
    weights = b"".join(each.full_tensor().detach().numpy().tobytes() for each in model.parameters())
    result = {"resumed_from": done, "weights_sha256": hashlib.sha256(weights).hexdigest()}
    Path(os.environ["SKY_RESULT"]).write_text(json.dumps(result))
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an orderly exit.


main()
