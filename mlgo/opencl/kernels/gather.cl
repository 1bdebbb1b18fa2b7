// Copies an array of any strides to a row-major one. Sizes and strides, in bytes, run from the last axis.

typedef struct { long count, offset, item, axes, sizes[8], strides[8]; } View;

kernel void gather(global const uchar *from, global uchar *to, View view) {
    long index = get_global_id(0), rest = index, at = view.offset;
    if (index >= view.count) return;
    for (int axis = 0; axis < view.axes; axis++) {
        at += rest % view.sizes[axis] * view.strides[axis];
        rest /= view.sizes[axis];
    }
    for (int i = 0; i < view.item; i++) to[index * view.item + i] = from[at + i];
}
