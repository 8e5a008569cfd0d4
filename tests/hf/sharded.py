"""Training under FSDP2, against stock transformers in one process. Run it with torchrun."""

import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tilework.hf
from hf.test_peft import TOKENS, adapted, assert_close


def two_steps(model, tokens):
    """The second step's gradients, which are right only if the first one's update was seen."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    return {name: each.grad for name, each in trained.items()}


def check(folder, plain, mesh, adapt):
    ours = tilework.hf.load(folder, dtype=torch.float32)
    stock = transformers.AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager")
    layers, (ours, stock) = ours.model.layers, map(adapt, (ours, stock))
    for module in (*layers, ours):
        fully_shard(module, mesh=mesh)
    own = TOKENS.chunk(mesh.size())[mesh.get_rank()].to(mesh.device_type)
    found = {name: each.full_tensor() for name, each in two_steps(ours.to(mesh.device_type), own).items()}
    assert_close(found, two_steps(stock, TOKENS))


if __name__ == "__main__":
    backend, quantized, plain = sys.argv[1:]
    dist.init_process_group(backend)
    mesh = init_device_mesh("cuda" if backend == "nccl" else "cpu", (dist.get_world_size(),))
    check(plain, plain, mesh, lambda model: model)
    check(plain, plain, mesh, adapted)
    check(quantized, plain, mesh, adapted)
    dist.destroy_process_group()
    print("passed")
