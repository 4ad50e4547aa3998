"""Finds the layers whose `weight` a model reads for itself, and so needs as a dense tensor.

It reads the bytecode of each `forward` and of the methods that it names, since there is no input to
run the model on. A layer that it misses makes the model raise: torch takes no `SparseMatrix`.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer

# These read weights for a fused path, which a sparse layer turns off.
_PREPARED = (TransformerEncoder.forward, TransformerEncoderLayer.forward)
# What a SparseMatrix answers as a tensor does.
_ANSWERED = ("device", "dtype", "shape")


def _forward_code(kind: type) -> set[CodeType]:
    bases = [base for base in kind.__mro__ if base not in (Module, object)]
    found: set[CodeType] = set()

    def visit_methods(name: str) -> None:
        for member in (vars(base).get(name) for base in bases):
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and function not in _PREPARED:
                visit(getattr(inspect.unwrap(function), "__code__", None))

    def visit(code: object) -> None:
        if isinstance(code, CodeType) and code not in found:
            found.add(code)
            for name in code.co_names:
                visit_methods(name)
            for constant in code.co_consts:
                visit(constant)

    visit_methods("forward")
    return found


def _chains(code: CodeType) -> Iterator[tuple[str, list[str]]]:
    """Each `a.b.c` as a list, after the name that was loaded before it."""
    before, chain = "", [""]
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield before, chain
            # From Python 3.13, one instruction can load two variables.
            names = step.argval if isinstance(step.argval, tuple) and step.argval else [step.argval]
            before, chain = chain[-1], [str(names[-1])]


def _reads(kind: type) -> set[tuple[bool, str, bool]]:
    """Whether the path starts at `self`, the path, and whether only the weight's type is tested."""
    reads = set()
    for code in _forward_code(kind):
        for before, (root, *chain) in _chains(code):
            if "weight" in chain[1:]:
                end = chain.index("weight", 1)
                if not any(name in _ANSWERED for name in chain[end + 1 : end + 2]):
                    reads.add((root == "self", ".".join(chain[:end]), before == "isinstance"))
    return reads


def layers_read_directly(model: Module) -> set[Module]:
    reads = {kind: _reads(kind) for kind in set(map(type, model.modules()))}
    found = set()
    for owner in model.modules():
        for from_self, path, is_type_test in reads[type(owner)]:
            # T5 casts a layer's input only if the weight is a tensor. One dtype needs no cast.
            if is_type_test and len({x.dtype for x in owner.parameters()}) == 1:
                continue
            for name, layer in owner.named_modules(remove_duplicate=False):
                if name == path or (not from_self and name.endswith(f".{path}")):
                    found.add(layer)
    return found
