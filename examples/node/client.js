// A client that needs only the protos. Run `npm install` in this directory first.
//
//   node client.js HOST:PORT teach LABEL IMAGE...
//   node client.js HOST:PORT classify IMAGE...
//   node client.js HOST:PORT bill IMAGE...

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

// The Python client's defaults.
const CLASSIFY_TIMEOUT_MS = 30_000;
const BILL_TIMEOUT_MS = 180_000;

const definitions = loader.loadSync(
  ["plateful/v1/kiosk.proto", "plateful/v1/technician.proto", "google/rpc/status.proto", "google/rpc/error_details.proto"],
  { includeDirs: [join(import.meta.dirname, "../../protos")], enums: String, defaults: true },
);
const { google, plateful } = grpc.loadPackageDefinition(definitions);

const [address, command, ...operands] = process.argv.slice(2);
const createClient = (Service) => new Service(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
const readPhoto = (path) => ({ encoded: readFileSync(path) });

/** Return a failed call's reason, such as "NOT_AN_IMAGE" (see errors.proto), or undefined if it has none. */
function decodeErrorReason(error) {
  const [trailer] = error.metadata?.get("grpc-status-details-bin") ?? [];
  const details = trailer ? google.rpc.Status.deserialize(trailer).details : [];
  return details
    .filter((detail) => detail.type_url.endsWith("/google.rpc.ErrorInfo"))
    .map((detail) => google.rpc.ErrorInfo.deserialize(detail.value))
    .find((info) => info.domain === "plateful")?.reason;
}

/** Store the images as samples of `label`, in one change. */
async function teachClass(label, ...paths) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const call = createClient(plateful.v1.Technician).learn((error, response) => (error ? reject(error) : resolve(response)));
  call.write({ requestId: randomUUID() });
  for (const path of paths) call.write({ label, name: path, photo: readPhoto(path) });
  call.end({ last: true }); // Without `last`, the daemon treats the stream as truncated and stores nothing.
  console.log((await promise).change.summary);
}

/** Print each image's label and candidates. */
async function classifyImages(...paths) {
  const kiosk = createClient(plateful.v1.Kiosk);
  for (const path of paths) {
    const deadline = Date.now() + CLASSIFY_TIMEOUT_MS;
    const response = await promisify(kiosk.classify).call(kiosk, { photo: readPhoto(path) }, { deadline });
    const candidates = response.candidates.map(({ label, confidence }) => `${label} ${confidence.toFixed(2)}`);
    console.log(`${path}: ${response.label ?? `unknown, ${response.unknownReason}`} (${candidates.join(", ")})`);
  }
}

/** Print each tray's items, and its total or else the reasons that a person must check it. */
async function printBills(...paths) {
  const kiosk = createClient(plateful.v1.Kiosk);
  for (const path of paths) {
    const deadline = Date.now() + BILL_TIMEOUT_MS;
    const { items, totals } = await promisify(kiosk.classifyItems).call(kiosk, { photo: readPhoto(path) }, { deadline });
    const labels = items.map((item) => item.label ?? "unknown").join(", ");
    const result = totals.needsReview ? `needs review: ${totals.reviewReasons.join(", ")}` : `total ${totals.price}`;
    console.log(`${path}: [${labels}] ${result} (confidence ${totals.confidence.toFixed(2)})`);
  }
}

try {
  const runCommand = { teach: teachClass, classify: classifyImages, bill: printBills }[command];
  if (!runCommand || !operands.length) throw new Error("Usage: node client.js HOST:PORT (teach LABEL | classify | bill) IMAGE...");
  await runCommand(...operands);
} catch (error) {
  const reason = decodeErrorReason(error);
  console.error(reason ? `${reason}: ${error.details}` : error.message);
  process.exit(1);
}
