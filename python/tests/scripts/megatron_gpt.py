"""Trains small GPTs with Megatron-core, and saves what each rank saw: megatron_gpt.py FOLDER CASE..."""

import dataclasses
import logging
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import nn

LENGTH, BATCH, MICRO_BATCHES = 16, 16, 2  # With 16 sequences, the cross-entropy's tensors look wide.
OVERFLOWING_STEP, COUNTED_FROM = 1, 20


@dataclasses.dataclass
class Case:
    model: dict = dataclasses.field(default_factory=dict)
    ddp: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    width: int = 72  # Its vectors are no multiple of 64 values, so padding follows them.
    words: int = 250
    steps: int = 3
    rate: float = 3e-3
    passes: int = 1
    """How often a step runs the schedule, each time with a reduction of the gradients."""
    in_one_call: bool = False
    saves: bool = False


SHARDED = {"use_distributed_optimizer": True}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 50_000}
TP, PP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
SP = TP | {"sequence_parallel": True}
EXPERTS = {"num_moe_experts": 16, "moe_ffn_hidden_size": 32, "add_bias_linear": False}
EXPERTS |= {"moe_token_dispatcher_type": "alltoall", "moe_aux_loss_coeff": 0.01}
EP = EXPERTS | {"expert_model_parallel_size": 2}
CASES = {
    "ddp": Case(),
    "ddp-overlap": Case(ddp=OVERLAP | {"average_in_collective": True}),
    "sharded": Case(ddp=SHARDED | {"grad_reduce_in_fp32": True}, saves=True),
    "sharded-overlap": Case(ddp=SHARDED | OVERLAP | {"overlap_param_gather": True}),
    "coalesced": Case(ddp=SHARDED | OVERLAP, in_one_call=True),
    "float32-sum": Case(ddp=SHARDED | OVERLAP | {"reduce_scatter_with_fp32_accumulation": True}),
    "experts": Case(EXPERTS, SHARDED),
    "float16": Case(ddp=SHARDED, dtype=torch.float16),
    "passes": Case(passes=3, steps=2),
    "tp": Case(TP, SHARDED, saves=True),
    "sp": Case(
        SP | {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    ),
    "pp": Case(PP | {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}),
    "interleaved": Case(
        PP | {"virtual_pipeline_model_parallel_size": 2, "batch_p2p_comm": False, "overlap_p2p_comm": True}
    ),
    "ep": Case(EP, SHARDED),
    "ep-gathered": Case(EP | {"moe_token_dispatcher_type": "allgather"}),
    "expert-tp": Case(
        SP | EXPERTS | {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_overlap": True}
    ),
    "bytes": Case(ddp=SHARDED, width=512, words=2048, steps=30, rate=1e-4),
    # These three need four ranks.
    "replicas": Case(TP, SHARDED),
    "instances": Case(ddp=SHARDED | OVERLAP | {"num_distributed_optimizer_instances": 2}),
    "all": Case(SP | PP | EP | {"expert_tensor_parallel_size": 1}, SHARDED, steps=12),
}


class Norm(nn.LayerNorm):
    """Without Apex or Transformer Engine, Megatron has no norm for sequence parallelism."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = self.bias.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class Call(nn.Module):
    """Runs a function inside a module's forward, as a model would."""

    def forward(self, function, *args):
        return function(*args)


def use_groups(config, instances):
    """New groups cost NCCL seconds, so they are kept for as long as the cases fit them."""
    global layout
    sizes = "tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor"
    wanted = {name: getattr(config, name) for name in (f"{size}_parallel_size" for size in sizes)}
    if (wanted := wanted | {"num_distributed_optimizer_instances": instances}) != layout:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**(layout := wanted))


def build(case):
    chunks = case.model.get("virtual_pipeline_model_parallel_size")
    stages = case.model.get("pipeline_model_parallel_size", 1)
    types = {
        "params_dtype": case.dtype,
        "bf16": case.dtype is torch.bfloat16,
        "fp16": case.dtype is torch.float16,
    }
    config = TransformerConfig(
        num_layers=2 * (chunks or 1),
        hidden_size=case.width,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_dtype=case.dtype,
        use_cpu_initialization=True,
        **types,
        **case.model,
    )
    use_groups(config, case.ddp.get("num_distributed_optimizer_instances", 1))
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    layer = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, moe_grouped_gemm=False)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    block = TransformerBlockSubmodules([layer] * (2 // stages), Norm)
    stage, models = parallel_state.get_pipeline_model_parallel_rank(), []
    for chunk in range(chunks or 1):
        place = chunk * stages + stage
        ends = {"pre_process": place == 0, "post_process": place == stages * (chunks or 1) - 1}
        more = {"share_embeddings_and_output_weights": True, "vp_stage": chunks and chunk}
        gpt = GPTModel(config, block, case.words, LENGTH, **ends, **more).to(device)
        model = Float16Module(config, gpt)
        if case.in_one_call:  # A second type makes a second bucket.
            gpt.decoder.final_layernorm.float()
        ddp = DistributedDataParallelConfig(**case.ddp)
        models.append(DistributedDataParallel(config, ddp, model, disable_bucketing=case.in_one_call))
    sharded = {
        name: case.ddp.get(name, False) for name in ("use_distributed_optimizer", "overlap_param_gather")
    }
    options = OptimizerConfig(lr=case.rate, initial_loss_scale=1024.0, hysteresis=1, **types, **sharded)
    optimizer = get_megatron_optimizer(options, models)
    config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    config.no_sync_func = [model.no_sync for model in models] if chunks else models[0].no_sync
    return models, optimizer


def batches(case):
    """Each word is one of the two that can follow the last, so that there is something to learn."""
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        first = torch.randint(case.words, (BATCH, 1), generator=generator)
        strides = torch.randint(1, 3, (BATCH, LENGTH + 1), generator=generator)
        yield ((first + strides.cumsum(1)) % case.words).to(device)


def forward(data, model):
    text, places = next(data), torch.arange(LENGTH, device=device).expand(BATCH, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)

    def mean(losses):
        return losses.float().mean(), {"loss": losses.detach().float().mean()}

    return model(text[:, :-1], places, mask, labels=text[:, 1:].contiguous()), mean


def parameters(models):
    return {f"{i}.{name}": p for i, model in enumerate(models) for name, p in model.named_parameters()}


def copied(tensor):
    return tensor.detach().to("cpu", copy=True)


def noise(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(shape, generator=generator).to(device, dtype)


def probe_experts(layer, width):
    """Gives a layer of experts the same input in every job, and returns what its dispatcher moved."""
    dispatcher, moved = layer.token_dispatcher, {}
    dispatch = dispatcher.token_dispatch

    def watched(*given):
        arrived = [tensor.clone() for tensor in dispatch(*given)]  # Megatron will reuse their memory.
        for name, before, after in zip(("tokens", "probabilities"), given, arrived, strict=True):
            (back,) = torch.autograd.grad(after, before, noise(*after.shape, dtype=after.dtype), True)
            moved[name], moved[f"gradients of {name}"] = copied(after), copied(back)
        return arrived

    dispatcher.token_dispatch = watched
    layer(noise(LENGTH, BATCH, width).requires_grad_())
    del dispatcher.token_dispatch
    return moved


def probe(case, models):
    """Returns the results of single calls on fixed values, which show whether a codec has touched them."""
    gpt, found = models[-1].module.module, {}
    if gpt.config.expert_model_parallel_size > 1:
        found |= probe_experts(gpt.decoder.layers[0].mlp, case.width)
    if gpt.config.tensor_model_parallel_size > 1 and gpt.post_process:
        logits, labels = noise(LENGTH, BATCH, case.words // 2, dtype=torch.float32), next(batches(case))
        found["cross-entropy"] = Call()(gpt.compute_language_model_loss, labels[:, 1:], logits)
        if not gpt.config.sequence_parallel:
            hidden, weight = noise(LENGTH, BATCH, case.width), gpt.shared_embedding_or_output_weight()
            found["logits"], _ = gpt.output_layer(hidden, weight=weight, runtime_gather_output=True)
    if parallel_state.get_data_parallel_world_size() == 1:  # What remains are the norms and the tied head.
        for parameter in parameters(models).values():
            parameter.main_grad.copy_(noise(*parameter.shape))
        Call()(finalize_model_grads, models)
        found["synchronized"] = torch.cat([p.main_grad.flatten() for p in parameters(models).values()])
    return {name: copied(tensor) for name, tensor in found.items()}


def save(folder, models, optimizer):
    """Writes a distributed checkpoint, and returns the tensors that it holds."""
    folder.mkdir(exist_ok=True)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"distrib_optim_sharding_type": "dp_reshardable", "dp_cp_group": group}
    state = {"model": models[0].module.sharded_state_dict(metadata=metadata)}
    state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    dist_checkpointing.save(state, str(folder))
    dist.barrier()
    loaded = dist_checkpointing.load_plain_tensors(str(folder))
    return {name: copied(value) for name, value in loaded.items() if isinstance(value, torch.Tensor)}


def counters():
    """Returns the loopback's bytes, and those that mxcomm has counted for stock and for itself."""
    torch.cuda.synchronize()
    dist.barrier()
    rows = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines())
    stats = sys.modules["mxcomm"].stats() if "mxcomm" in sys.modules else {}
    counted = {name: (each.stock_between_bytes, each.between_bytes) for name, each in stats.items()}
    return next(int(row[9]) for row in rows if row[0] == "lo"), counted


def run(name, case):
    models, optimizer = build(case)
    seen = {"probes": probe(case, models), "losses": [], "stepped": []}
    data = [batches(case) for _ in models]
    for step in range(case.steps):
        if step == COUNTED_FROM:
            seen["before"] = counters()
        optimizer.zero_grad()
        for model in models:
            model.zero_grad_buffer()
        if case.dtype is torch.float16 and step == OVERFLOWING_STEP and dist.get_rank() == 1:
            models[0].buffers[0].grad_data[10] = torch.inf  # This lies in rank 0's shard.
        for _ in range(case.passes):
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=data if len(models) > 1 else data[0],
                model=models if len(models) > 1 else models[0],
                num_microbatches=MICRO_BATCHES,
                seq_length=LENGTH,
                micro_batch_size=BATCH,
            )
        if step == 0:
            seen["gradients"] = {name: copied(p.main_grad) for name, p in parameters(models).items()}
        seen["losses"] += [each["loss"].item() for each in losses]
        seen["stepped"].append(bool(optimizer.step()[0]))
    seen["after"] = counters()
    if case.ddp.get("overlap_param_gather"):
        models[0].disable_forward_pre_hook()
    seen["weights"] = {name: copied(p) for name, p in parameters(models).items()}
    seen["checkpoint"] = save(folder / name, models, optimizer) if case.saves else {}
    torch.save(seen, folder / f"{name}.{dist.get_rank()}.pt")


warnings.simplefilter("ignore")
logging.getLogger("megatron").setLevel(logging.ERROR)
folder, layout = Path(sys.argv[1]), None
folder.mkdir(exist_ok=True)
device = torch.cuda.current_device()
dist.init_process_group("nccl")
for name in sys.argv[2:]:
    run(name, CASES[name])
dist.destroy_process_group()
