use crate::error::{Result, bail};
pub fn cases(_: Option<&str>, _: &std::path::Path) -> Result<String> {
    bail!("not built yet")
}
pub fn describe(_: &str) -> Result<String> {
    bail!("not built yet")
}
pub fn markdown() -> String {
    String::new()
}
pub fn table() -> String {
    String::new()
}
