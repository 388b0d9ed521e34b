// @ts-check
// Runs pi-agent-core's agents for the benchmark: node host.mjs PORT PROVIDER_URL
//
// A line "N prompt" starts a turn of that connection's conversation N. Its answer comes back as lines "N text", and "N"
// ends it. Text is gathered for 25 ms, as a Fascicle node gathers it, so that pi pays for no write of its own per token.
import { createServer } from "node:net";
import { createInterface } from "node:readline";
import { Agent } from "@earendil-works/pi-agent-core";

const GATHER_MS = 25;
const [port, baseUrl] = process.argv.slice(2);

/** @type {import("@earendil-works/pi-ai").Model<"openai-completions">} */
const model = {
  id: "loadtest",
  name: "loadtest",
  api: "openai-completions",
  provider: "loadtest",
  baseUrl,
  reasoning: false,
  input: ["text"],
  cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
  contextWindow: 1_000_000,
  maxTokens: 100_000,
};

createServer({ noDelay: true }, (socket) => {
  /** @type {Map<string, Agent>} */
  const agents = new Map();
  let gathered = "";

  function flush() {
    if (gathered) socket.write(gathered);
    gathered = "";
  }

  /** @param {string} number */
  function start(number) {
    const agent = new Agent({ initialState: { model }, getApiKey: () => "none" });
    agent.subscribe((event) => {
      if (event.type !== "message_update" || event.assistantMessageEvent.type !== "text_delta") return;
      if (!gathered) setTimeout(flush, GATHER_MS);
      gathered += `${number} ${event.assistantMessageEvent.delta}\r\n`;
    });
    agents.set(number, agent);
    return agent;
  }

  const lines = createInterface({ input: socket, crlfDelay: Number.POSITIVE_INFINITY });
  // The harness closes with a reset.
  lines.on("error", () => socket.destroy());
  lines.on("line", async (line) => {
    const number = line.slice(0, line.indexOf(" "));
    await (agents.get(number) ?? start(number)).prompt(line.slice(number.length + 1));
    gathered += `${number}\r\n`;
    flush();
  });
}).listen(Number(port), "127.0.0.1");
