"""Built-in workloads. Each is written against the public interface alone."""
