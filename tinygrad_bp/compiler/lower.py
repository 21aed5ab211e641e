"""Write a whole plan as one LLVM module: a function for each stage, and the loop that drives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd import array_ops
from ..graph.trace import Node
from .buffers import Buffer
from .fuse import Call, Kernel
from .ir import BYTES, Function, Vec, where
from .kernels import KernelWriter
from .plan import Plan, Routine
from .views import base_of, seen_as

STEPS_PER_FUNCTION = 100  # LLVM's time grows faster than a function's length
PARAMETERS = "ptr %arena, ptr %tables, ptr %rows, ptr %log"

# for epoch in range(epochs):
#     for first in range(start, stop, batch): step(orders[epoch][first:])
#     if finish: last_step(orders[epoch][stop:]); end(log[epoch])
DRIVER = """
define void @epochs(ptr %arena, ptr %tables, ptr %orders, ptr %logs, i64 %order_stride, i64 %log_stride,
                    i64 %epochs, i64 %start, i64 %stop, i64 %batch, i64 %finish) #0 {
entry:
  br label %epoch
epoch:
  %done = phi i64 [0, %entry], [%now_done, %next]
  %order = phi ptr [%orders, %entry], [%next_order, %next]
  %log = phi ptr [%logs, %entry], [%next_log, %next]
  br label %step
step:
  %first = phi i64 [%start, %epoch], [%following, %step]
  %rows = getelementptr i64, ptr %order, i64 %first
  call void @step(ptr %arena, ptr %tables, ptr %rows, ptr %log)
  %following = add i64 %first, %batch
  %more = icmp slt i64 %following, %stop
  br i1 %more, label %step, label %stepped
stepped:
  %finishing = icmp ne i64 %finish, 0
  br i1 %finishing, label %end, label %next
end:
  %last_rows = getelementptr i64, ptr %order, i64 %stop
  call void @last_step(ptr %arena, ptr %tables, ptr %last_rows, ptr %log)
  call void @end(ptr %arena, ptr %tables, ptr %last_rows, ptr %log)
  br label %next
next:
  %now_done = add i64 %done, 1
  %next_order = getelementptr i8, ptr %order, i64 %order_stride
  %next_log = getelementptr i8, ptr %log, i64 %log_stride
  %again = icmp slt i64 %now_done, %epochs
  br i1 %again, label %epoch, label %exit
exit:
  ret void
}
"""


class Lowering:
    """The module's text, and what must be put in the arena before it runs."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.declarations = {"declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"}
        self.definitions: list[str] = []
        self.address_tables: dict[int, np.ndarray] = {}  # by offset
        self.products: dict[int, tuple[Node, dict[Node, Buffer]]] = {}  # by the offset of a function pointer
        for name, routine in plan.routines.items():
            self._write_routine(name, routine)
        if "step" in plan.routines:
            self.definitions.append(DRIVER)
            if "last_step" not in plan.routines:
                self._define("last_step", Function(self.declarations))

    def text(self) -> str:
        attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
        return "\n".join([*sorted(self.declarations), *self.definitions, attributes])

    def _define(self, name: str, fn: Function) -> None:
        self.definitions.append(
            "\n".join([f"define void @{name}({PARAMETERS}) #0 {{", *fn.lines, "ret void\n}"])
        )

    def _write_routine(self, name: str, routine: Routine) -> None:
        main = Function(self.declarations)
        for i, slot in enumerate(routine.fed):
            _fetch_rows(main, i, self.plan.slots[slot])
        if len(routine.steps) <= STEPS_PER_FUNCTION:
            self._write_steps(main, routine.steps, routine.buffers)
        else:
            for start in range(0, len(routine.steps), STEPS_PER_FUNCTION):
                part = Function(self.declarations)
                self._write_steps(part, routine.steps[start : start + STEPS_PER_FUNCTION], routine.buffers)
                self._define(f"{name}.{start}", part)
                main.lines.append(f"call void @{name}.{start}({PARAMETERS})")
        for i, slot in enumerate(routine.logged):
            number = main.load(main.pointer("%arena", self.plan.slots[slot].offset), "double", key="logged")
            main.store(number, main.pointer("%log", 8 * i))
        self._define(name, main)

    def _write_steps(self, fn: Function, steps: Sequence[Kernel | Call], buffers: dict[Node, Buffer]) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                KernelWriter(fn, step, self.plan, buffers).write()
            elif step.node.op is array_ops.matmul:
                offset = self.plan.arena.extend(8)
                self.products[offset] = step.node, buffers
                callback = fn.emit(f"load ptr, ptr {fn.pointer('%arena', offset)}")
                fn.lines.append(f"call void {callback}()")
            else:
                self._write_move(fn, step.node, buffers)

    def _write_move(self, fn: Function, node: Node, buffers: dict[Node, Buffer]) -> None:
        """Any rearrangement: NumPy applies it to the addresses now, and a loop follows them later."""
        assert node.op is not None
        result, adding = buffers[node], node.op in (array_ops.scatter, array_ops.scatter_add)
        sources = [seen_as(x, buffers[base_of(x)].addresses) for x in node.inputs]
        kinds = [buffers[base_of(x)].kind for x in node.inputs]
        if adding:
            fn.loop(result.layout[1] // BYTES[result.kind], lambda i, _: _clear(fn, result, i))
        if node.op is array_ops.gather:
            source = self._looked_up(fn, sources[0], sources[1], node)
            self._copy(fn, source, kinds[0], result.addresses, result.kind, result.addresses.size)
        elif node.op is array_ops.scatter_add:
            target = self._looked_up(fn, result.addresses, sources[1], node)
            self._copy(fn, sources[0], kinds[0], target, result.kind, sources[0].size, adding)
        elif adding:
            targets = _joined([result.addresses[index] for index in node.options["indices"]])
            self._copy(fn, _joined(sources), kinds[0], targets, result.kind, targets.size, adding)
        else:
            moved = np.ravel(node.op.forward(*sources, **node.options))
            for kind in dict.fromkeys(kinds):
                marks = [np.full(source.shape, kind == other) for source, other in zip(sources, kinds)]
                chosen = np.ravel(node.op.forward(*marks, **node.options))
                self._copy(
                    fn, moved[chosen], kind, result.addresses.ravel()[chosen], result.kind, chosen.sum()
                )

    def _follow(self, fn: Function, addresses: Any) -> Any:
        """A function from a counter to a pointer, for a table of addresses."""
        if callable(addresses):
            return addresses
        table = np.ravel(addresses).astype(np.int64)
        offset = self.plan.arena.extend(table.nbytes)
        self.address_tables[offset] = table
        return lambda i: fn.pointer("%arena", fn.load(fn.pointer("%arena", i * 8 + offset), "i64"))

    def _looked_up(self, fn: Function, addresses: np.ndarray, positions: np.ndarray, node: Node) -> Any:
        """Like `_follow`, for the addresses at positions that are only known when the code runs."""
        position_at, address_at = self._follow(fn, positions), self._follow(fn, addresses)

        def pointer(i: Any) -> str:
            position = fn.load(position_at(i), "double", key=node)
            # The trace has the positions checked, but the verdict comes later: stay inside until then.
            return address_at(where((position >= 0) & (position < addresses.size), position, 0).to("i64"))

        return pointer

    def _copy(
        self,
        fn: Function,
        sources: Any,
        kind: str,
        targets: Any,
        new_kind: str,
        count: int,
        adding: bool = False,
    ) -> None:
        source_at, target_at = self._follow(fn, sources), self._follow(fn, targets)

        def one(i: Any, _: Any) -> None:
            number, target = fn.load(source_at(i), kind, key=object()).to(new_kind), target_at(i)
            fn.store(number + fn.load(target, new_kind, key=object()) if adding else number, target)

        fn.loop(int(count), one)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _clear(fn: Function, buffer: Buffer, i: Any) -> None:
    fn.store(fn.constant(0, buffer.kind), fn.pointer("%arena", i * BYTES[buffer.kind] + buffer.offset))


def _fetch_rows(fn: Function, table: int, buffer: Buffer) -> None:
    """Copy the batch's rows of a C-ordered table into a slot."""
    start = fn.emit(f"load ptr, ptr {fn.pointer('%tables', 8 * table)}")
    itemsize, run = BYTES[buffer.kind], buffer.contiguous or 0
    run_bytes = itemsize * (buffer.shape[run] if run else 1)

    def copy(axis: int, source: Vec, target: Any) -> None:
        if axis >= run:
            pointers = f"ptr {fn.pointer('%arena', target)}, ptr {fn.pointer(start, source * run_bytes)}"
            fn.lines.append(f"call void @llvm.memcpy.p0.p0.i64({pointers}, i64 {run_bytes}, i1 false)")
        else:
            n, stride = buffer.shape[axis], buffer.layout[0][axis]
            fn.loop(n, lambda i, _: copy(axis + 1, source * n + i, i * stride + target))

    def copy_row(i: Any, _: Any) -> None:
        copy(1, fn.load(fn.pointer("%rows", i * 8), "i64"), i * buffer.layout[0][0] + buffer.offset)

    fn.loop(buffer.shape[0], copy_row)
