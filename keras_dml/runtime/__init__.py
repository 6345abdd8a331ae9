"""What all engines share: choosing an adapter, running a kernel, and errors. This file imports nothing."""
