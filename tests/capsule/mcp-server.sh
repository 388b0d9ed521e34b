# A small MCP server over stdio. It notes in the file `heard` each call that hangs, and each cancel.
# With NEWEST=only it has no `initialize`. Otherwise `server/discover` ends it, as it does some real ones.
count=0 extra=
reply() { printf '{"jsonrpc":"2.0","id":%s,%s}\n' "$id" "$1"; }
notify() { printf '{"jsonrpc":"2.0","method":"notifications/%s","params":%s}\n' "$1" "$2"; }
say() { reply "\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}"; }
field() { printf %s "$line" | sed -n "s/.*\"$1\":\"\{0,1\}\([^\",}]*\).*/\1/p"; }

echo "a banner, which is no message"
while read -r line; do
  id=$(field id)
  case $NEWEST$(field method) in
  onlyinitialize) reply '"error":{"code":-32601,"message":"no such method"}' && continue ;;
  server/discover) exit 1 ;;
  esac
  case $(field method) in
  server/discover)
    reply '"result":{"resultType":"complete","supportedVersions":["2026-07-28"],"capabilities":{},"ttlMs":0,"cacheScope":"private"}' ;;
  initialize)
    reply '"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"m","version":"1"}}' ;;
  tools/list)
    tools='{"name":"run","description":"Runs a line","inputSchema":{"type":"object","properties":{"code":{"type":"string"}},"required":["code"]}}'
    tools=$tools',{"name":"invalid","inputSchema":{"type":"object","required":7}}'
    for name in count dotted.name rich fail refuse hang die grow $extra; do
      tools=$tools',{"name":"'$name'","inputSchema":{"type":"object"}}'
    done
    reply "\"result\":{\"tools\":[$tools]}" ;;
  notifications/cancelled) echo cancel >>heard ;;
  notifications/*) ;;
  tools/call)
    case $(field name) in
    run) say "$(sh -c "$(field code)" 2>/dev/null </dev/null | tr '\n' ' ')" ;;
    count | dotted.name | grown) count=$((count + 1)) && say $count ;;
    rich) reply '"result":{"content":[{"type":"image","data":"AAAA","mimeType":"image/png"}],"structuredContent":{"n":1}}' ;;
    fail) reply '"result":{"content":[{"type":"text","text":"no luck"}],"isError":true}' ;;
    refuse) reply '"error":{"code":-32602,"message":"not like that"}' ;;
    hang)
      echo hang >>heard
      notify progress "{\"progressToken\":$(field progressToken),\"progress\":1,\"total\":2,\"message\":\"half of $TOKEN\"}" ;;
    die) echo "last words" >&2 && exit 3 ;;
    grow) extra=grown && notify tools/list_changed {} && say grew ;;
    esac ;;
  *) reply '"error":{"code":-32601,"message":"no such method"}' ;;
  esac
done
