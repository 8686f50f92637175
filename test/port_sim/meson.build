# The waiting loop and the liveness thread, on a simulated kernel.
