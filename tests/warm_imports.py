"""Imported once by the server that ranks are forked from, so that they start at once."""

import contextlib
import gc
import os

import torch
import torch._dynamo
import transformers

import shardwright

transformers.logging.set_verbosity_error()
transformers.LlamaForCausalLM  # noqa: B018  (loads the modelling code)
with contextlib.suppress(ImportError):  # the GPU tests run without them
    import lightning  # noqa: F401
    from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # planning would initialize CUDA before the fork
    with torch.device("meta"):  # the first plan of a process takes seconds of lazy imports
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        )
        ids = torch.zeros(2, 4, dtype=torch.long)
    shardwright.plan(model, kwargs={"input_ids": ids, "labels": ids}, mesh=2, cluster="cpu")
gc.freeze()  # sharding looks through all objects for ties and optimizers, and these hold none
