//! Generates the message types from the schema, with no need for protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=weft.proto");
    let schema = protox::compile(["weft.proto"], ["."])?;
    let enums = schema.file.iter().flat_map(|file| &file.enum_type);
    let apis = enums.filter(|it| it.name() == "Api").flat_map(|it| &it.value);
    let count = apis.map(|api| api.number() + 1).max().ok_or("the schema has no Api")?;
    let path = std::path::Path::new(&std::env::var("OUT_DIR")?).join("api_count.rs");
    std::fs::write(path, format!("const API_COUNT: usize = {count};\n"))?;
    prost_build::Config::new().btree_map(["."]).compile_fds(schema)?;
    Ok(())
}
