"""Write a whole plan as one LLVM module, with a function for each stage."""

from itertools import groupby

import numpy as np

from ...functions.windows import fold
from ...graph.transforms.loops import split
from .. import threads
from ..instructions.ir import IRFunction, Vec
from ..planning.buffers import Buffers
from ..planning.fusion import Exit, Kernel, Step, Unfused
from ..planning.plan import Plan, StagePlan
from ..primitives import VIEW_WRITES
from ..stage import body_input_slot, body_output_slot
from .epochs import EPOCH_LOOP, write_batch_fetch
from .kernels import KernelWriter
from .moves import write_move
from .strided import Strided, copy

STEPS_PER_FUNCTION = 100  # LLVM's time grows faster than a function's length.
MIN_CALLED_KERNEL = 1000  # instructions, beside which a call costs nothing
PARAMETERS = "ptr %arena, ptr %tables, ptr %rows, ptr %log"  # of a stage; only `fit` passes the last three
ATTRIBUTES = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'


class ModuleWriter:
    """Writes the module's text, and notes what a Machine must put in the arena before the code runs."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.declarations: set[str] = set()
        self.definitions: list[str] = []
        self.kernel_names: dict[tuple[str, ...], str] = {}  # by the lines of their functions
        self.most_chunks = 1  # of any kernel
        self.job_state: int | None = None  # its offset, if any kernel runs in parallel
        for name, stage in plan.stages.items():
            self._write_stage(name, stage)
        if "step" in plan.stages:
            self.definitions.append(EPOCH_LOOP)
            if "last_step" not in plan.stages:
                self._define("last_step", IRFunction(self.declarations))

    def text(self) -> str:
        return "\n".join([*sorted(self.declarations), *self.definitions, ATTRIBUTES])

    def _define(self, name: str, fn: IRFunction, parameters: str = PARAMETERS) -> None:
        lines = [f"define void @{name}({parameters}) #0 {{", *fn.lines, "ret void", "}"]
        self.definitions.append("\n".join(lines))

    def _write_stage(self, name: str, stage: StagePlan) -> None:
        fn = IRFunction(self.declarations)
        for i, slot in enumerate(stage.fed):
            write_batch_fetch(fn, i, self.plan.slots[slot])
        for is_exit, group in groupby(stage.steps, lambda step: isinstance(step, Exit)):
            steps = list(group)
            if is_exit:
                fn.return_if(fn.load(fn.in_arena(stage.buffers[steps[0].node].offset), "double") != 0)
            elif len(stage.steps) <= STEPS_PER_FUNCTION:
                self._write_steps(fn, steps, stage)
            else:
                for start in range(0, len(steps), STEPS_PER_FUNCTION):
                    part = IRFunction(self.declarations)
                    self._write_steps(part, steps[start : start + STEPS_PER_FUNCTION], stage)
                    label = f"{name}.{len(self.definitions)}"
                    self._define(label, part)
                    fn.lines.append(f"call void @{label}({PARAMETERS})")
        for i, slot in enumerate(stage.logged):
            fn.store(fn.load(fn.in_arena(self.plan.slots[slot].offset), "double"), fn.pointer("%log", 8 * i))
        self._define(name, fn)

    def _write_steps(self, fn: IRFunction, steps: list[Step], stage: StagePlan) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                self._write_kernel(fn, step, stage)
            elif isinstance(step, Unfused) and step.node in stage.bodies:
                self._write_scan(fn, step, stage.bodies[step.node], stage.buffers)
            else:
                write_move(fn, step.node, stage.buffers, self.plan.arena)

    def _write_kernel(self, fn: IRFunction, kernel: Kernel, stage: StagePlan) -> None:
        """Write a kernel in line, or call it. Threads call a long one in chunks."""
        arena, buffers, trips = self.plan.arena, stage.buffers, kernel.trip_count
        if kernel.node.op in VIEW_WRITES:  # It may skip elements, or add to them.
            fn.clear(fn.in_arena(buffers[kernel.node].offset), buffers[kernel.node].nbytes)
        # Chunks along a window would write the same elements, and those along the lanes the same cache lines.
        overlapping = kernel.unpadded_loops if kernel.node.op is fold else []
        loops = [i for i in kernel.output_loops if i not in overlapping and trips(i) > 1]
        if kernel.cost >= threads.MIN_PARALLEL_KERNEL and loops:
            loop = max(loops, key=lambda i: (i != kernel.vector_loop, min(trips(i), threads.FEW_CHUNKS)))
            chunks = threads.chunk_count(trips(loop), kernel.cost)
            self.most_chunks = max(self.most_chunks, chunks)
            name, table = self._as_function(kernel, buffers, loop, chunks)
            if self.job_state is None:
                self.job_state = arena.extend(threads.JOB_STATE_BYTES)
                self.definitions.append(threads.RUNTIME)
            pointers = f"ptr {fn.in_arena(table)}, ptr {fn.in_arena(self.job_state)}, ptr @{name}"
            fn.lines.append(f"call void @parallel_for({pointers}, i64 {chunks})")
        elif kernel.cost >= MIN_CALLED_KERNEL and len(stage.steps) > STEPS_PER_FUNCTION:
            name, table = self._as_function(kernel, buffers)
            fn.lines.append(f"call void @{name}(ptr {fn.in_arena(table)}, i64 0)")
        else:
            KernelWriter(fn, kernel, buffers, arena).write()

    def _as_function(
        self, kernel: Kernel, buffers: Buffers, loop: int = 0, chunks: int = 1
    ) -> tuple[str, int]:
        """The name of a function for a chunk of the kernel, and the offset of its argument in the arena.

        That is a table of how far away each buffer lies, so the like layers of a deep model share their code.
        """
        fn, arena = IRFunction(self.declarations), self.plan.arena
        writer = KernelWriter(fn, kernel, buffers, arena)
        for i, buffer in enumerate(dict.fromkeys(buffers[x] for x in (kernel.node, *kernel.sources))):
            writer.starts[buffer] = fn.pointer("%table", fn.load(fn.pointer("%table", 8 * i), "i64"))
        if chunks > 1:
            writer.restrict(loop, Vec(fn, "%chunk", "i64", 1), chunks)
        writer.write()
        body = tuple(fn.lines)
        if body not in self.kernel_names:
            self.kernel_names[body] = f"kernel.{len(self.definitions)}"
            self._define(self.kernel_names[body], fn, "ptr %table, i64 %chunk")
        distances = np.array([buffer.offset for buffer in writer.starts], np.int64)
        table = arena.embed(distances)
        distances -= table
        return self.kernel_names[body], table

    def _write_scan(self, fn: IRFunction, step: Unfused, body: str, buffers: Buffers) -> None:
        """Copy the inputs into the body's slots, call it for each row, and copy its results out."""
        options, slots = step.node.options, self.plan.slots
        carries, length = options["carries"], options["length"]
        inputs = [
            (Strided.of_node(x, buffers), Strided.of_buffer(slots[body_input_slot(body, i)]))
            for i, x in enumerate(step.node.inputs)
        ]
        initial, scanned, invariant = split(inputs, carries, options["scanned"])
        final: list[tuple[Strided, Strided]] = []
        stacked: list[tuple[Strided, Strided]] = []
        for result in step.results:
            k = result.options["k"]
            slot = Strided.of_buffer(slots[body_output_slot(body, k, carries)])
            outputs = final if k < carries else stacked
            outputs.append((slot, Strided.of_node(result, buffers)))

        for source, slot in initial + invariant:
            copy(fn, source, slot)
        for i in fn.loop(length):
            row = length - 1 - i if options["reverse"] else i
            for source, slot in scanned:
                copy(fn, source.row(row), slot)
            fn.lines.append(f"call void @{body}({PARAMETERS})")
            for slot, target in stacked:
                copy(fn, slot, target.row(row))
        for slot, target in final:
            copy(fn, slot, target)
