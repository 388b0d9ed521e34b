//! A page that needs no other file and runs no script.

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:72rem;margin:2rem auto;padding:0 1rem}\
table{border-collapse:collapse;margin-bottom:1.5rem}td{padding:.25rem 1rem .25rem 0;border-bottom:1px solid #ddd}\
tr:first-child,td:first-child{font-weight:600}svg{max-width:100%;height:auto}";

/// `body` is markup.
pub fn page(title: &str, body: &str) -> String {
    let title = escape(title);
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width\"><title>{title}</title><style>{STYLE}</style>\n\
         <h1>{title}</h1>\n{body}</html>\n"
    )
}

pub fn table(rows: &[Vec<String>]) -> String {
    let row = |cells: &Vec<String>| {
        format!("<tr>{}</tr>\n", cells.iter().map(|cell| format!("<td>{}</td>", escape(cell))).collect::<String>())
    };
    format!("<table>\n{}</table>\n", rows.iter().map(row).collect::<String>())
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
