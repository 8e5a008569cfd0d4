"""Spread a layer's experts over processes, and check it against one process.

torchrun --nproc-per-node 2 examples/expert_parallel.py          # a GPU each
torchrun --nproc-per-node 2 examples/expert_parallel.py --cpu
"""

import os
import sys

import torch
import torch.distributed as dist

import tilework as tw

EXPERTS, K, HIDDEN, INTERMEDIATE = 16, 4, 256, 128

on_cpu = "--cpu" in sys.argv
if not on_cpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.set_default_device("cpu" if on_cpu else "cuda")
dist.init_process_group("gloo" if on_cpu else "nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Every rank makes all the weights, for the check below. A real model would load only its own.
torch.manual_seed(0)
gate_up = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5
down = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5
expert_ranks = torch.arange(EXPERTS) % ranks
mine = expert_ranks == rank
layer = tw.ExpertParallel(tw.Experts(gate_up[mine], down[mine]), expert_ranks)

torch.manual_seed(1 + rank)
tokens = 50 + 10 * rank
x = torch.randn(tokens, HIDDEN)
weights, ids = tw.topk_softmax(torch.randn(tokens, EXPERTS), K, renormalize=True)
out = layer(x, weights, ids)

torch.testing.assert_close(out, tw.fused_moe(x, tw.Experts(gate_up, down), weights, ids))
print(f"rank {rank}: the result for {tokens} tokens matches one process")
dist.destroy_process_group()
