//! A stand-in CUDA driver that interprets PTX, for tests on machines with no GPU.
