// POST /v1/agents/AGENT/pathways/summarize with {"text": "..."}
export default async (input: { text: string }) => {
  const { text } = await $engine().request(input.text, { system: "Summarize the text in one sentence." });
  return { summary: text };
};
