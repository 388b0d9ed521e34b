/** Notes that last as long as the thread. */

const FILE = "notes.txt";

/** Every note, the oldest first. */
export async function list(): Promise<string[]> {
  if (!(await workspace.list()).includes(FILE)) return [];
  return (await workspace.read(FILE)).split("\n");
}

/** Keeps one line, and returns how many there are. */
export async function add(note: string): Promise<number> {
  const notes = [...(await list()), note];
  await workspace.write(FILE, notes.join("\n"));
  return notes.length;
}
