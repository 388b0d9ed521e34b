/**
 * Reads a node's server-sent events, whose lines end in LF and whose data is one line.
 * An event that the connection cuts short is dropped.
 * @param {() => Promise<string | undefined>} read Gives the next piece of text, or nothing at the end.
 * @returns {AsyncGenerator<{ id?: string, event?: string, data: string }>}
 */
export async function* events(read) {
  /** @type {Record<string, string>} */
  let fields = {};
  let unfinished = "";
  for (let text = await read(); text !== undefined; text = await read()) {
    const lines = text.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    for (const line of lines) {
      const colon = line.indexOf(": ");
      if (colon > 0) fields[line.slice(0, colon)] = line.slice(colon + 2);
      if (line) continue;
      if (fields.data) yield { id: fields.id, event: fields.event, data: fields.data };
      fields = {};
    }
  }
}
