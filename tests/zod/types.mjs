// zod's common types, for test_schemas.py. With no argument it prints each one's JSON schema. With `check` it reads
// {name: [reply, ...]} and prints the replies that zod refuses.
import { readFileSync } from "node:fs";
import { z } from "zod";
import { z as older } from "zod-4.1";

const Colour = z.enum(["red", "green", "rose"]);
const Tree = z.object({ leaf: z.boolean(), get left() { return Tree.optional(); } });
const tagged = (tag, more) => z.object({ kind: z.literal(tag), ...more });

const types = {
  "primitives": z.object({ a: z.string().max(5), b: z.number(), c: z.boolean(), d: z.null(), e: Colour.optional() }),
  "defaults": z.object({ a: z.int().default(1), b: z.string().max(3).nullable(), c: z.never().optional() }),
  "email": z.email(),
  "email in 4.1": older.email(),
  "url": z.url(),
  "uuids": z.tuple([z.uuid(), z.uuidv4(), z.guid()]),
  "other ids": z.tuple([z.nanoid(), z.cuid2(), z.ulid(), z.e164()]),
  "times": z.tuple([z.iso.datetime(), z.iso.datetime({ offset: true }), z.iso.date(), z.iso.time()]),
  "duration": z.iso.duration(),
  "addresses": z.tuple([z.ipv4(), z.ipv6(), z.cidrv4()]),
  "hostname": z.hostname(),
  "encodings": z.tuple([z.base64(), z.base64url(), z.hex()]),
  "emoji": z.emoji(),
  "startsWith": z.string().startsWith("a.b"),
  "endsWith": z.string().max(6).endsWith("x"),
  "startsWith and includes": z.string().max(6).startsWith("a").includes("x"),
  "lowercase": z.string().lowercase(),
  "regex": z.string().regex(/^[\w-.]{2,5}$/),
  "templateLiteral": z.templateLiteral(["a", z.int()]),
  "integers": z.tuple([z.int(), z.int32(), z.uint32(), z.int().positive().multipleOf(5).max(99)]),
  "floats": z.tuple([z.float32(), z.float64(), z.number().positive(), z.number().gt(0).lt(0.5)]),
  "record": z.record(z.string(), z.boolean()),
  "record by enum": z.record(Colour, z.boolean()),
  "partialRecord": z.partialRecord(Colour, z.boolean()),
  "record by regex": z.record(z.string().regex(/^k\d$/), z.boolean()),
  "record by length": z.record(z.string().min(1).max(3), z.boolean()),
  "record by uuid": z.record(z.uuid(), z.boolean()),
  "array": z.array(Colour).min(1).max(3),
  "union": z.union([z.int(), Colour]),
  "xor": z.xor([z.string().max(2), z.number()]),
  "union by strings": z.discriminatedUnion("kind", [tagged("a", { n: z.int() }), tagged("b")]),
  "union by integers": z.discriminatedUnion("kind", [tagged(1, { n: z.boolean() }), tagged(2)]),
  "intersection": z.intersection(z.object({ a: Colour }), z.object({ b: z.boolean() })),
  "recursive": Tree,
};

const each = (entries, change) => Object.fromEntries(Object.entries(entries).map(([name, it]) => [name, change(it, name)]));
if (process.argv[2] === "check") {
  const refused = (replies, name) => replies.filter((reply) => !types[name].safeParse(JSON.parse(reply)).success);
  console.log(JSON.stringify(each(JSON.parse(readFileSync(0, "utf8")), refused)));
} else {
  console.log(JSON.stringify(each(types, (type, name) => (name.endsWith("4.1") ? older : z).toJSONSchema(type))));
}
