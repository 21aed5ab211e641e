"""Write a whole plan as one LLVM module, with a function for each stage."""

from ...autograd import array_ops
from ...graph.nodes import Node
from ...graph.transforms.loops import split
from .. import threads
from ..instructions.ir import IRFunction, Vec
from ..planning.buffers import Buffers
from ..planning.fusion import Kernel, Step, Unfused
from ..planning.plan import Plan, StagePlan
from ..primitives import VIEW_WRITES
from ..stage import body_input_slot, body_output_slot
from .epochs import EPOCH_LOOP, write_batch_fetch
from .kernels import KernelWriter
from .moves import write_move
from .strided import Strided, copy

STEPS_PER_FUNCTION = 100  # LLVM's time grows faster than a function's length.
PARAMETERS = "ptr %arena, ptr %tables, ptr %rows, ptr %log"  # of a stage; only `fit` passes the last three
ATTRIBUTES = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'


class ModuleWriter:
    """Writes the module's text, and notes what a Machine must put in the arena before the code runs."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.declarations: set[str] = set()
        self.definitions: list[str] = []
        self.job_state: int | None = None  # its offset, if any kernel runs in parallel
        self.blas_calls: dict[int, tuple[Node, Buffers]] = {}  # by the offset of a function pointer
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
        if len(stage.steps) <= STEPS_PER_FUNCTION:
            self._write_steps(fn, stage.steps, stage)
        else:
            for start in range(0, len(stage.steps), STEPS_PER_FUNCTION):
                part = IRFunction(self.declarations)
                self._write_steps(part, stage.steps[start : start + STEPS_PER_FUNCTION], stage)
                self._define(f"{name}.{start}", part)
                fn.lines.append(f"call void @{name}.{start}({PARAMETERS})")
        for i, slot in enumerate(stage.logged):
            fn.store(fn.load(fn.in_arena(self.plan.slots[slot].offset), "double"), fn.pointer("%log", 8 * i))
        self._define(name, fn)

    def _write_steps(self, fn: IRFunction, steps: list[Step], stage: StagePlan) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                self._write_kernel(fn, step, stage.buffers)
            elif step.node.op is array_ops.matmul:
                offset = self.plan.arena.extend(8)
                self.blas_calls[offset] = step.node, stage.buffers
                callback = fn.emit(f"load ptr, ptr {fn.in_arena(offset)}")
                fn.lines.append(f"call void {callback}()")
            elif step.node in stage.bodies:
                self._write_scan(fn, step, stage.bodies[step.node], stage.buffers)
            else:
                write_move(fn, step.node, stage.buffers, self.plan.arena)

    def _write_kernel(self, fn: IRFunction, kernel: Kernel, buffers: Buffers) -> None:
        """Write a kernel in line or, if it is long, as a function of its own that threads call in chunks."""
        arena, trips = self.plan.arena, kernel.trip_count
        if kernel.node.op in VIEW_WRITES:  # It may skip elements, or add to them.
            fn.clear(fn.in_arena(buffers[kernel.node].offset), buffers[kernel.node].nbytes)
        # Chunks along a window would write the same elements, and those along the lanes the same cache lines.
        loops = [i for i in kernel.output_loops if i not in kernel.unpadded_loops and trips(i) > 1]
        if kernel.cost < threads.MIN_PARALLEL_KERNEL or not loops:
            KernelWriter(fn, kernel, buffers, arena).write()
            return
        loop = max(loops, key=lambda i: (i != kernel.vector_loop, min(trips(i), threads.MAX_CHUNKS)))
        chunks, name = min(trips(loop), threads.MAX_CHUNKS), f"chunk.{len(self.definitions)}"
        job = IRFunction(self.declarations)
        KernelWriter(job, kernel, buffers, arena).write_chunk(loop, Vec(job, "%chunk", "i64", 1), chunks)
        self._define(name, job, "ptr %arena, i64 %chunk")
        if self.job_state is None:
            self.job_state = arena.extend(threads.JOB_STATE_BYTES)
            self.definitions.append(threads.RUNTIME)
        state = fn.in_arena(self.job_state)
        fn.lines.append(f"call void @parallel_for(ptr %arena, ptr {state}, ptr @{name}, i64 {chunks})")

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
