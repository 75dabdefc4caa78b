package bisectrepro.agent;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.zip.CRC32;
import java.util.zip.CRC32C;

/**
 * Walks the elements of a strided array, and digests their bytes. The digest is two checksums whose polynomials share
 * no factor, so it is as strong as one of 64 bits, and the processor computes both.
 */
final class Elements {
    private static final ThreadLocal<ByteBuffer> CHUNK =
            ThreadLocal.withInitial(() -> ByteBuffer.allocate(1 << 16).order(ByteOrder.LITTLE_ENDIAN));

    final long size, span; // in bytes: of the elements, and from the first to the end of the last
    private final List<long[]> axes = new ArrayList<>(); // each with its length, and its stride in bytes
    private final int width;
    private final CRC32C high = new CRC32C();
    private final CRC32 low = new CRC32();
    private final ByteBuffer chunk = CHUNK.get();
    private ByteBuffer memory;
    private boolean isSent;

    /** The walk is in row-major order, or else `asStored`. */
    Elements(long[] shape, long[] strides, int width, boolean asStored) {
        this.width = width;
        List<long[]> given = new ArrayList<>();
        for (int axis = 0; axis < shape.length; axis++) {
            if (shape[axis] > 1) given.add(new long[] {shape[axis], strides[axis] * width});
        }
        if (asStored) given.sort(Comparator.comparingLong(axis -> -axis[1]));
        long count = 1, last = 0;
        for (long[] axis : given) {
            count *= axis[0];
            last += (axis[0] - 1) * axis[1];
            // An axis that only continues the next one is joined with it, so that runs are long.
            boolean joins = !axes.isEmpty() && axes.get(axes.size() - 1)[1] == axis[0] * axis[1];
            axes.add(joins ? new long[] {axes.remove(axes.size() - 1)[0] * axis[0], axis[1]} : axis);
        }
        if (axes.isEmpty()) axes.add(new long[] {1, width});
        size = count * width;
        span = last + width;
    }

    /** If `isSent`, the bytes go to the feed too. */
    long digest(ByteBuffer memory, boolean isSent) {
        this.memory = memory.order(ByteOrder.LITTLE_ENDIAN);
        this.isSent = isSent;
        chunk.clear();
        walk(0, 0);
        drain();
        return high.getValue() << 32 | low.getValue();
    }

    private void walk(int axis, int start) {
        int length = (int) axes.get(axis)[0], stride = (int) axes.get(axis)[1];
        if (axis < axes.size() - 1) {
            for (int index = 0; index < length; index++) walk(axis + 1, start + index * stride);
            return;
        }
        while (length > 0) {
            if (chunk.remaining() < width) drain();
            int count = Math.min(length, chunk.remaining() / width);
            take(start, stride, count);
            start += count * stride;
            length -= count;
        }
    }

    private void take(int start, int stride, int count) {
        int at = chunk.position();
        if (stride == width) {
            memory.position(start).get(chunk.array(), at, count * width);
        } else if (width == Float.BYTES) {
            for (int index = 0; index < count; index++) chunk.putInt(at + index * Float.BYTES, memory.getInt(start + index * stride));
        } else {
            for (int index = 0; index < count; index++) memory.position(start + index * stride).get(chunk.array(), at + index * width, width);
        }
        chunk.position(at + count * width);
    }

    private void drain() {
        high.update(chunk.array(), 0, chunk.position());
        low.update(chunk.array(), 0, chunk.position());
        if (isSent) Feed.write(chunk.array(), chunk.position());
        chunk.clear();
    }
}
