//! Tokenizer, chat templates, incremental decoding, output parsers and grammars.
