"""The code that only compiled `fit` needs: the loop over epochs and batches, and fetching a batch."""

from ..instructions.ir import BYTES, Int, IRFunction
from ..planning.buffers import Buffer

# for epoch in range(epochs):
#     for first in range(start, stop, batch): step(orders[epoch][first:])
#     if finish: last_step(orders[epoch][stop:]); end(log[epoch])
EPOCH_LOOP = """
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


def write_batch_fetch(fn: IRFunction, table: int, slot: Buffer) -> None:
    """`slot[...] = tables[table][rows]`, where the table is in C order."""
    start = fn.emit(f"load ptr, ptr {fn.pointer('%tables', 8 * table)}")
    run_axis = slot.contiguous or 0  # One memcpy takes this axis, unless it is the batch's own.
    run_bytes = BYTES[slot.lane_type] * (slot.shape[run_axis] if run_axis else 1)

    def copy_from(axis: int, run: Int, offset: Int) -> None:
        if axis >= run_axis:
            fn.memcpy(fn.in_arena(offset), fn.pointer(start, run * run_bytes), run_bytes)
        else:
            for i in fn.loop(slot.shape[axis]):
                copy_from(axis + 1, run * slot.shape[axis] + i, i * slot.strides[axis] + offset)

    for i in fn.loop(slot.shape[0]):
        copy_from(1, fn.load(fn.pointer("%rows", i * 8), "i64"), i * slot.strides[0] + slot.offset)
