// fascicle run AGENT hello --name Ada
export default async ({ name = "world" }: { name?: string }) => {
  const { stdout } = await process.run("cat", { input: `Hello, ${name}!` });
  console.log(stdout);
};
