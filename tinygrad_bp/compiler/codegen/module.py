"""Write a whole plan as one LLVM module: a function for each stage, and the loop that drives them."""

from collections.abc import Sequence
from typing import Any

from ...autograd import array_ops
from ...graph.nodes import Node
from ...graph.transforms.loops import split
from .. import threads as team
from ..instructions.ir import BYTES, Function, Vec
from ..planning.buffers import Buffer
from ..planning.fusion import Call, Kernel
from ..planning.plan import Plan, Routine
from ..stage import result_slot
from .kernels import KernelWriter
from .moves import Mover
from .strided import Block, copy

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
        self.board: int | None = None  # where threads meet, if any kernel is shared
        self.mover = Mover(plan.arena)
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

    def _define(self, name: str, fn: Function, parameters: str = PARAMETERS) -> None:
        self.definitions.append(
            "\n".join([f"define void @{name}({parameters}) #0 {{", *fn.lines, "ret void\n}"])
        )

    def _write_routine(self, name: str, routine: Routine) -> None:
        main = Function(self.declarations)
        for i, slot in enumerate(routine.fed):
            _fetch_rows(main, i, self.plan.slots[slot])
        if len(routine.steps) <= STEPS_PER_FUNCTION:
            self._write_steps(main, routine.steps, routine)
        else:
            for start in range(0, len(routine.steps), STEPS_PER_FUNCTION):
                part = Function(self.declarations)
                self._write_steps(part, routine.steps[start : start + STEPS_PER_FUNCTION], routine)
                self._define(f"{name}.{start}", part)
                main.lines.append(f"call void @{name}.{start}({PARAMETERS})")
        for i, slot in enumerate(routine.logged):
            number = main.load(main.pointer("%arena", self.plan.slots[slot].offset), "double", key="logged")
            main.store(number, main.pointer("%log", 8 * i))
        self._define(name, main)

    def _write_steps(self, fn: Function, steps: Sequence[Kernel | Call], routine: Routine) -> None:
        buffers = routine.buffers
        for step in steps:
            if isinstance(step, Kernel):
                self._write_kernel(fn, step, buffers)
            elif step.node.op is array_ops.matmul:
                offset = self.plan.arena.extend(8)
                self.products[offset] = step.node, buffers
                callback = fn.emit(f"load ptr, ptr {fn.pointer('%arena', offset)}")
                fn.lines.append(f"call void {callback}()")
            elif step.node in routine.bodies:
                self._write_loop(fn, step, routine)
            else:
                self.mover.write(fn, step.node, buffers)

    def _write_kernel(self, fn: Function, kernel: Kernel, buffers: dict[Node, Buffer]) -> None:
        writer = KernelWriter(fn, kernel, self.plan, buffers)
        writer.clear()
        # Parts along the lanes would share cache lines, and parts along a window would share elements.
        loops = [i for i in kernel.outer_loops if i not in kernel.exact_loops and kernel.passes(i) > 1]
        if kernel.cost < team.WORTH_SHARING or not loops:
            return writer.write()
        loop = max(loops, key=lambda i: (i != kernel.lane_loop, min(kernel.passes(i), team.MOST_PARTS)))
        parts, name = min(kernel.passes(loop), team.MOST_PARTS), f"part.{len(self.definitions)}"
        own = Function(self.declarations)
        KernelWriter(own, kernel, self.plan, buffers).write_part(loop, Vec(own, "%part", "i64", 1), parts)
        self._define(name, own, "ptr %arena, i64 %part")
        if self.board is None:
            self.board = self.plan.arena.extend(team.BOARD_BYTES)
            self.definitions.append(team.CODE)
        board = fn.pointer("%arena", self.board)
        fn.lines.append(f"call void @share(ptr %arena, ptr {board}, ptr @{name}, i64 {parts})")

    def _write_loop(self, fn: Function, step: Call, routine: Routine) -> None:
        """Copy the inputs into the body's slots, call it for each row, and copy its results out."""
        node, body, buffers = step.node, routine.bodies[step.node], routine.buffers
        carries, scanned, length, reverse = map(
            node.options.__getitem__, ("carries", "scanned", "length", "reverse")
        )
        slots = self.plan.slots
        inputs = [(Block.seen(x, buffers), Block.of(slots[body, "in", i])) for i, x in enumerate(node.inputs)]
        starts, rows, shared = split(inputs, carries, scanned)
        results = {x.options["k"]: Block.of(buffers[x]) for x in step.results}
        made = {k: Block.of(slots[result_slot(body, k, carries)]) for k in results}
        for source, slot in starts + shared:
            copy(fn, source, slot)

        def one_step(i: Any, _: Any) -> None:
            row = length - 1 - i if reverse else i
            for source, slot in rows:
                copy(fn, source.row(row), slot)
            fn.lines.append(f"call void @{body}({PARAMETERS})")
            for k in (k for k in results if k >= carries):
                copy(fn, made[k], results[k].row(row))

        fn.loop(length, one_step)
        for k in (k for k in results if k < carries):
            copy(fn, made[k], results[k])


def _fetch_rows(fn: Function, table: int, buffer: Buffer) -> None:
    """Copy the batch's rows of a C-ordered table into a slot."""
    start = fn.emit(f"load ptr, ptr {fn.pointer('%tables', 8 * table)}")
    itemsize, run = BYTES[buffer.kind], buffer.contiguous or 0
    run_bytes = itemsize * (buffer.shape[run] if run else 1)

    def copy_run(axis: int, source: Vec, target: Any) -> None:
        if axis >= run:
            pointers = f"ptr {fn.pointer('%arena', target)}, ptr {fn.pointer(start, source * run_bytes)}"
            fn.lines.append(f"call void @llvm.memcpy.p0.p0.i64({pointers}, i64 {run_bytes}, i1 false)")
        else:
            n, stride = buffer.shape[axis], buffer.layout[0][axis]
            fn.loop(n, lambda i, _: copy_run(axis + 1, source * n + i, i * stride + target))

    def copy_row(i: Any, _: Any) -> None:
        copy_run(1, fn.load(fn.pointer("%rows", i * 8), "i64"), i * buffer.layout[0][0] + buffer.offset)

    fn.loop(buffer.shape[0], copy_row)
