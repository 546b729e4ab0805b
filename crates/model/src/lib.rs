//! DeepSeek-V3, Mixtral, Llama and GraniteMoe as lists of operations.
