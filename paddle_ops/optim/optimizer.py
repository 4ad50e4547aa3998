"""What the optimizers share: splitting a step between our kernels and torch, and loading state."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from paddle_ops._core.checks import HALVES, accumulator_dtype, as_int, check_shape
from paddle_ops.rows.gradients import as_selected_rows, gradient_terms
from paddle_ops.rows.receivers import RECEIVERS
from paddle_ops.rows.shards import (
    is_dtensor,
    local,
    local_gradient,
    own_rows,
    splitting_groups,
    with_whole_shapes,
)
from paddle_ops.rows.update import Options, Rule, Terms, update_table

Group = dict[str, Any]
State = dict[str, Any]

_KIND_OF_OPTION = {"dampening": "SGD", "lr_decay": "Adagrad", "betas": "Adam", "alpha": "RMSprop"}


def new_step_count() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


def count_step(state: State) -> float:
    """Keeps the count on the host, where reading it never waits for the GPU."""
    step = state["step"].cpu()
    count = step.item() + 1.0
    state["step"] = step.fill_(count)
    return count


def _rounds_stochastically(group: Group, param: Tensor) -> bool:
    return group["stochastic_rounding"] and param.dtype == torch.bfloat16


def _next_noise_key(seed: int, index: int, param: Tensor, state: State) -> int:
    # A count of its own, since SGD has no step count and a float32 one stops at 2**24.
    # torch.distributed.checkpoint leaves it out for Adagrad, so the step count stands in for it.
    state["roundings"] = state.get("roundings", int(state.get("step", 1)) - 1) + 1
    # Each part of a split parameter gets noise of its own, and copies of a part get the same.
    numbers = seed, index, state["roundings"], *(g.rank() for g in splitting_groups(param))
    digest = hashlib.blake2b(" ".join(map(str, numbers)).encode(), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)


def refuse_to_discard(params: Iterable[Tensor]) -> None:
    """Raises if the gradient that `zero_grad` should drop has already updated its table."""
    tables = [RECEIVERS[id(param)] for param in params if id(param) in RECEIVERS]
    updated = [table for table in tables if table.used_options is not None]
    for table in updated:  # So that training can go on after the error.
        table.start_step()
    if updated:
        updated[0].refuse(
            "zero_grad() came between that pass and optimizer.step(), and cannot undo the update; "
            "skip a batch before its backward pass, or remove the handle"
        )


class RowSparseOptimizer(Optimizer):
    """Goes before a torch optimizer among the bases, which still updates the dense gradients."""

    # The state tensors that follow the parameter's shape, and the keys that no state may lack.
    _buffers: ClassVar[tuple[str, ...]]
    _required: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: ParamsT, args: tuple, kwargs: dict, **options: Any) -> None:
        # torch checks its arguments on an empty group, so that it allocates no state.
        super().__init__([{"params": []}], *args, **kwargs)
        Optimizer.__init__(self, params, self.defaults | options)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this at each step. Our kernels do not unscale, even with fused=True."""
        for _, table in self._tables_in_backward():
            if not table.is_scaled:
                table.refuse(
                    "a GradScaler steps its optimizer, so it has got a scaled gradient; pass the "
                    "scaler as update_in_backward(..., scaler=scaler)"
                )
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructors set it for fused=True."""

    def _tables_in_backward(self) -> list[tuple[Group, Any]]:
        return [
            (group, RECEIVERS[id(param)])
            for group in (self.param_groups if RECEIVERS else ())
            for param in group["params"]
            if id(param) in RECEIVERS
        ]

    def _find(self, param: Tensor) -> tuple[Group, int]:
        """The parameter's group, and its number among all parameters."""
        pairs = ((group, other) for group in self.param_groups for other in group["params"])
        for index, (group, other) in enumerate(pairs):
            if other is param:
                return group, index
        raise RuntimeError("a table that is updated in the backward pass has left its optimizer")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            as_int("seed", param_group.get("seed", self.defaults.get("seed", 0)))
        super().add_param_group(param_group)

    def _advance(self, group: Group, param: Tensor, state: State) -> Rule:
        """Creates the state if need be, counts the step, and says how to update the parameter."""
        raise NotImplementedError

    def _buffer_shape(self, group: Group, param: Tensor) -> torch.Size:
        return param.shape

    def _needs_kernel(self, group: Group, param: Tensor, grad: Tensor) -> bool:
        return (grad.is_sparse and not param.is_sparse) or _rounds_stochastically(group, param)

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if RECEIVERS:
            refuse_to_discard(param for group in self.param_groups for param in group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, or none if a sparse one is invalid."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @torch._disable_dynamo
    def _update(self) -> None:
        fused, dense_groups, index = [], [], 0
        tables = self._tables_in_backward()
        # For all tables first, so that the next backward pass can update them even if this raises.
        used = [table.start_step() for _, table in tables]
        for (group, table), options in zip(tables, used):
            table.finish_step(self, group, options)
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group in self.param_groups:
                dense = []
                for param in group["params"]:
                    if param.grad is not None:
                        self._check_state_shapes(group, param)
                    if param.grad is not None and self._needs_kernel(group, param, param.grad):
                        self._check_supported(group, param)
                        terms = gradient_terms(local(param), local_gradient(param))
                        fused.append((group, param, index, terms))
                    elif param.grad is not None:
                        dense.append(param)
                    index += 1
                for kind in (False, True):  # torch's foreach steps take DTensors only among theirs.
                    if params := [param for param in dense if is_dtensor(param) == kind]:
                        dense_groups.append(group | {"params": params})
            if dense_groups:
                self._update_with_torch(dense_groups)
            for arguments in fused:
                self._update_with_kernel(*arguments)

    def _check_state_shapes(self, group: Group, param: Tensor) -> None:
        """A load can resize a SparseLinear's values, which torch's fused steps would not notice."""
        for name, buffer in self._buffers_in(self.state.get(param, {})).items():
            check_shape(f"the optimizer's {name}", buffer, self._buffer_shape(group, param))

    def _check_supported(self, group: Group, param: Tensor) -> None:
        refused = [name for name in ("amsgrad", "differentiable", "capturable") if group.get(name)]
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            refused.append("CUDA graph capture")
        if refused:
            raise NotImplementedError(
                f"{refused[0]} is not supported with sparse gradients, stochastic rounding, "
                "row-wise Adagrad or paddle_formula"
            )

    def _follow(self, param: Tensor, state: State) -> State:
        """Brings the state to the parameter, which may have been moved or cast since."""
        dtype = accumulator_dtype(param.dtype)
        for name, buffer in self._buffers_in(state).items():
            if buffer.dtype != dtype or buffer.device != param.device:
                state[name] = buffer.to(param.device, dtype)
        return state

    def _buffers_in(self, state: State) -> dict[str, Tensor]:
        return {name: state[name] for name in self._buffers if state.get(name) is not None}

    def _update_with_kernel(
        self, group: Group, param: Tensor, index: int, terms: Terms, scale: float = 1.0
    ) -> None:
        state = self._follow(param, self.state[param])
        rule: Any = self._advance(group, param, state)
        is_noisy = _rounds_stochastically(group, param)
        options = Options(
            scale=-scale if group["maximize"] else scale,
            weight_decay=float(group["weight_decay"]),
            lazy=bool(group["lazy"]),
            noise_key=_next_noise_key(group["seed"], index, param, state) if is_noisy else None,
        )
        if is_dtensor(param):
            torch.autograd.graph.increment_version(param)
            param, rule = local(param), rule._make(map(local, rule))
        if param.dim() == 0:
            param = param[None]
            rule = rule._make(x[None] if isinstance(x, Tensor) else x for x in rule)
        update_table(param, terms, options, rule)

    def _update_with_torch(self, groups: list[Group]) -> None:
        """Runs torch's step on a twin that lists only these groups, with halves as float32."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, param_groups=groups, state=defaultdict(dict))
        pairs = []
        for group in groups:
            for i, param in enumerate(group["params"]):
                wide = group["params"][i] = _widened(param)
                pairs.append((param, wide))
                state = twin.state[wide] = self._follow(param, self.state.get(param, {}))
                if group.get("fused") and "step" in state:
                    state["step"] = state["step"].to(param.device)
        step: Any = super(RowSparseOptimizer, type(self)).step
        # torch wraps a class's step in the hooks once that class has an instance. Ours ran them.
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(twin)
        for param, wide in pairs:
            if wide is not param:
                param.copy_(wide)
            if twin.state[wide]:
                self.state[param] = twin.state[wide]

    def state_dict(self) -> dict[str, Any]:
        return with_whole_shapes(super().state_dict(), self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this optimizer or of torch's. Options that it lacks are kept."""
        buffers: dict[Tensor, dict[str, Tensor]] = {}

        # torch would cast the buffers to the parameter's dtype, so they go around its loader.
        def take_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
            sizes = [len(group["params"]) for group in saved["param_groups"]]
            if sizes != [len(group["params"]) for group in self.param_groups]:
                return None  # torch reports this.
            groups, states = [], dict(saved["state"])
            for own, group in zip(self.param_groups, saved["param_groups"]):
                groups.append({key: own[key] for key in self.defaults} | group)
                for param, key in zip(own["params"], group["params"]):
                    if state := states.get(key):
                        loaded = buffers[param] = self._loaded_buffers(groups[-1], param, state)
                        states[key] = deepcopy({k: x for k, x in state.items() if k not in loaded})
                self._check_kind(group)
            return saved | {"state": states, "param_groups": groups}

        def put_back(_: Optimizer) -> None:
            for param, loaded in buffers.items():
                self.state[param].update(loaded)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _check_kind(self, saved: Group) -> None:
        """State alone cannot tell another optimizer's checkpoint, since SGD requires none."""
        options = [option for option in _KIND_OF_OPTION if option in saved]
        if options and not any(option in self.defaults for option in options):
            raise ValueError(
                f"the checkpoint has {_KIND_OF_OPTION[options[0]]}'s option {options[0]}, "
                f"so it is not one of {type(self).__name__}"
            )

    def _loaded_buffers(self, group: Group, param: Tensor, state: State) -> dict[str, Tensor]:
        if missing := [name for name in self._required if name not in state]:
            raise ValueError(
                f"the checkpoint has no {missing[0]}, so it is not one of {type(self).__name__}"
            )
        buffers, shape = self._buffers_in(state), self._buffer_shape(group, param)
        for name, buffer in buffers.items():
            buffer = own_rows(f"the checkpoint's {name}", buffer, param)
            # torch.distributed.checkpoint fills our own buffers, which need no second copy.
            is_foreign = buffer is not self.state.get(param, {}).get(name)
            buffer = buffer.to(param.device, accumulator_dtype(param.dtype), copy=is_foreign)
            if buffer.is_sparse and not param.is_sparse:  # torch's SGD keeps such momentum.
                buffer = as_selected_rows(buffer).to_dense()
            if buffer.shape == param.shape != shape:  # Plain Adagrad's sums, for row-wise.
                buffer = buffer.flatten(1).mean(1)
            check_shape(f"the checkpoint's {name}", buffer, shape)
            buffers[name] = buffer
        return buffers


def _widened(param: Any) -> Tensor:
    if param.dtype not in HALVES:
        return param
    wide = param.float()
    wide.grad = param.grad.float()
    return wide
