"""These tests run vLLM on a GPU, and are collected only where it is installed."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["*"]
