const TRANSIENT = ["busy", "unavailable", "unreachable"];
/** A node sends a comment every 15 s, so a connection that is quiet for this long is dead. */
const SILENCE_MS = 45_000;

export class FascicleError extends Error {
  /**
   * @param {string} code The node's, or `unreachable`, or for an invocation `failed` or `cancelled`.
   * @param {string} message
   * @param {{ retryAfterMs?: number, cause?: unknown }} [details]
   */
  constructor(code, message, details = {}) {
    super(message, details);
    this.name = "FascicleError";
    this.code = code;
    this.retryAfterMs = details.retryAfterMs;
  }
}

/** The attempts at one call or one stream. */
export class Attempts {
  #signal;
  #patienceMs;
  #failures = 0;
  #failingSince = 0;
  #present = new AbortController();
  #abort = () => this.#present.abort();

  /** @param {number} patienceMs @param {AbortSignal} [signal] */
  constructor(patienceMs, signal) {
    this.#patienceMs = patienceMs;
    this.#signal = signal;
  }

  /** Starts an attempt, and gives the signal for its request. Pair it with `end`. */
  begin() {
    this.#signal?.throwIfAborted();
    this.#present = new AbortController();
    this.#signal?.addEventListener("abort", this.#abort);
    return this.#present.signal;
  }

  /** Closes the attempt's connection, if it is still in use. */
  end() {
    this.#signal?.removeEventListener("abort", this.#abort);
    this.#abort();
  }

  /**
   * Waits for the network, whose failure or silence becomes `unreachable`.
   * @template T @param {string} url @param {Promise<T>} step
   */
  async hear(url, step) {
    const timer = setTimeout(this.#abort, SILENCE_MS);
    try {
      return await step;
    } catch (cause) {
      this.#signal?.throwIfAborted();
      throw new FascicleError("unreachable", `cannot reach ${url}; check that the node is running`, { cause });
    } finally {
      clearTimeout(timer);
    }
  }

  succeeded() {
    this.#failures = 0;
  }

  /** Waits until the next attempt is due, or throws `error` if there is to be none. @param {unknown} error */
  async failed(error) {
    if (this.#failures++ === 0) this.#failingSince = Date.now();
    const isTransient = error instanceof FascicleError && TRANSIENT.includes(error.code);
    if (!isTransient || Date.now() - this.#failingSince >= this.#patienceMs) throw error;
    // The jitter keeps a restarted node's clients from all returning at once.
    const delay = Math.min(50 * 2 ** this.#failures, 2000) * (0.5 + Math.random() / 2);
    await new Promise((resolve) => {
      const timer = setTimeout(resolve, delay);
      this.#present.signal.addEventListener("abort", () => resolve(clearTimeout(timer)));
    });
  }
}
