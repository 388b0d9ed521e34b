// fascicle run coder fix
// Makes a repository with a bug, and a remote beside it, then hands both to the agent.

const SETUP = `git init -q --bare -b main remote.git && cd repo && git init -q -b main && git add . &&
  git commit -qm "Add a sum" && git remote add origin ../remote.git`;

export default async ({ task = "The tests fail. Fix the bug, commit, and push to origin." }: { task?: string }) => {
  await workspace.write("repo/sum.sh", "echo $(($1 - $2))\n");
  await workspace.write("repo/test.sh", 'test "$(sh sum.sh 2 3)" = 5 && echo passed\n');
  const setup = await process.run(SETUP);
  if (!setup.ok) throw new Error(`${setup.err}\n${setup.stderr}`);

  console.log((await axon.request(task)).text);
  const pushed = await process.run("git -C remote.git log --format=%s main");
  return pushed.ok ? `The remote has:\n${pushed.stdout.trim()}` : "Nothing was pushed.";
};
