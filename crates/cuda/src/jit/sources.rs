//! The folder `kernels/`, which the binary embeds.

use std::collections::BTreeMap;

use include_dir::{Dir, include_dir};

use crate::driver::{Kernel, TranslationUnit};
use crate::error::{Error, Result};

static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../kernels");

/// The kernel's file with its constants ahead of it, and every header that it reaches.
pub(super) fn translation_unit(kernel: &Kernel) -> Result<TranslationUnit> {
    let mut headers = BTreeMap::new();
    let mut pending = vec![kernel.file];
    while let Some(file) = pending.pop() {
        let missing = || Error::Compile { kernel: kernel.to_string(), log: format!("there is no file kernels/{file}") };
        let text = SOURCES.get_file(file).and_then(|file| file.contents_utf8()).ok_or_else(missing)?;
        #[cfg(debug_assertions)]
        let text = super::planted_faults::apply(kernel, text);
        if headers.insert(file, text).is_none() {
            pending.extend(text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()));
        }
    }
    let body = headers.remove(kernel.file).unwrap_or_default();
    let constants: String =
        kernel.constants.iter().map(|(name, value)| format!("constexpr int {name} = {value};\n")).collect();
    Ok(TranslationUnit { file: kernel.file, source: format!("{constants}#line 1\n{body}"), headers })
}

/// The path of every file that has an entry point.
#[cfg(test)]
pub(crate) fn kernel_files() -> impl Iterator<Item = &'static str> {
    let folders = std::iter::successors(Some(vec![&SOURCES]), |level| {
        Some(level.iter().flat_map(|folder| folder.dirs()).collect::<Vec<_>>()).filter(|next| !next.is_empty())
    });
    let paths = folders.flatten().flat_map(Dir::files).filter_map(|file| file.path().to_str());
    paths.filter(|path| path.ends_with(".cu"))
}
