package bisectrepro.agent;

import java.lang.reflect.Field;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;

/** Reaches DL4J's objects by name, so that one build of the agent serves any release in any class loader. */
final class Reflect {
    private static final ClassValue<Reflect> OF_CLASS = new ClassValue<>() {
        @Override
        protected Reflect computeValue(Class<?> type) {
            return new Reflect(type);
        }
    };

    private final Class<?> type;
    private final Set<String> supertypes = new HashSet<>();
    private Map<String, Method> methods;
    private Map<String, Field> fields;

    private Reflect(Class<?> type) {
        this.type = type;
        addSupertypes(type);
    }

    private void addSupertypes(Class<?> next) {
        if (next == null) return;
        if (next.getName().startsWith("org.nd4j.") || next.getName().startsWith("org.deeplearning4j.")) {
            supertypes.add(next.getName().substring(next.getName().lastIndexOf('.') + 1));
        }
        addSupertypes(next.getSuperclass());
        for (Class<?> each : next.getInterfaces()) addSupertypes(each);
    }

    /** Whether a value is of the class or interface of DL4J's that has this simple name. */
    static boolean is(Object value, String simpleName) {
        return value != null && OF_CLASS.get(value.getClass()).supertypes.contains(simpleName);
    }

    /** Call the public method that has this name and as many parameters. For a static one, pass its class. */
    @SuppressWarnings("unchecked")
    static <T> T call(Object target, String name, Object... arguments) {
        Class<?> type = target instanceof Class ? (Class<?>) target : target.getClass();
        Method method = OF_CLASS.get(type).methods().get(arguments.length == 0 ? name : name + arguments.length);
        if (method == null) throw new UnsupportedOperationException(type.getName() + " has no method " + name);
        try {
            return (T) method.invoke(target, arguments);
        } catch (InvocationTargetException error) {
            throw new IllegalStateException(name + " threw " + error.getCause(), error);
        } catch (IllegalAccessException error) {
            throw new IllegalStateException(error);
        }
    }

    /** The value of a field, or null if there is none of this name. */
    @SuppressWarnings("unchecked")
    static <T> T field(Object target, String name) {
        Field field = OF_CLASS.get(target.getClass()).fields().get(name);
        try {
            return field == null ? null : (T) field.get(target);
        } catch (IllegalAccessException error) {
            throw new IllegalStateException(error);
        }
    }

    static Set<String> fieldNames(Object target) {
        return OF_CLASS.get(target.getClass()).fields().keySet();
    }

    /** Of overloads with as many parameters, the one that takes a long wins. */
    private synchronized Map<String, Method> methods() {
        if (methods != null) return methods;
        methods = new HashMap<>();
        for (Method method : type.getMethods()) {
            int count = method.getParameterCount();
            String key = count == 0 ? method.getName() : method.getName() + count;
            boolean wins = !methods.containsKey(key) || (count > 0 && method.getParameterTypes()[0] == long.class);
            if (wins && method.trySetAccessible()) methods.put(key, method);
        }
        return methods;
    }

    private synchronized Map<String, Field> fields() {
        if (fields != null) return fields;
        fields = new TreeMap<>();
        for (Class<?> owner = type; owner != null; owner = owner.getSuperclass()) {
            for (Field field : owner.getDeclaredFields()) {
                if (!Modifier.isStatic(field.getModifiers()) && field.trySetAccessible()) fields.putIfAbsent(field.getName(), field);
            }
        }
        return fields;
    }
}
