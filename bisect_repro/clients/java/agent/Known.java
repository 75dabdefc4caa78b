package bisectrepro.agent;

import java.lang.ref.Reference;
import java.lang.ref.ReferenceQueue;
import java.lang.ref.WeakReference;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** What is known of some objects, for as long as they live. A WeakHashMap would call their hashCode, which runs ops. */
final class Known<V> {
    private static final class Key extends WeakReference<Object> {
        private final int hash;

        Key(Object thing, ReferenceQueue<Object> freed) {
            super(thing, freed);
            hash = System.identityHashCode(thing);
        }

        @Override
        public int hashCode() {
            return hash;
        }

        @Override
        public boolean equals(Object other) {
            return this == other || (get() != null && get() == ((Key) other).get());
        }
    }

    private final Map<Key, V> values = new ConcurrentHashMap<>();
    private final ReferenceQueue<Object> freed = new ReferenceQueue<>();

    V get(Object thing) {
        return values.get(new Key(thing, null));
    }

    V remove(Object thing) {
        return values.remove(new Key(thing, null));
    }

    void put(Object thing, V value) {
        for (Reference<?> key = freed.poll(); key != null; key = freed.poll()) values.remove(key);
        values.put(new Key(thing, freed), value);
    }
}
