#!/usr/bin/env bash
# An MCP client for images that have nothing but bash. Only an https:// server needs curl.
#   mcp SERVER                 lists its tools
#   mcp SERVER TOOL [JSON]     calls one, and prints the server's reply

here=$(dirname "$0")
export LC_ALL=C

fail() {
    echo "mcp: $*" >&2
    exit 1
}

# Sends a request, and leaves its reply to be read from descriptor $reply.
http() {
    local method=$1 url=$2 body=$3 line
    local sent=("${headers[@]}" "Accept: application/json, text/event-stream")
    [[ $body ]] && sent+=("Content-Type: application/json")
    [[ $session ]] && sent+=("Mcp-Session-Id: $session")
    [[ $version ]] && sent+=("MCP-Protocol-Version: $version")
    [[ $url =~ ^(https?)://(([^/:?]+)(:([0-9]+))?)(.*)$ ]] || fail "$url is not a URL"
    local parts=("${BASH_REMATCH[@]}")
    if [[ ${parts[1]} == https ]]; then
        exec {reply}< <(curl -sSiN --http1.1 --suppress-connect-headers -HExpect: \
            "${sent[@]/#/-H}" ${body:+--data-raw "$body"} "$url")
    else
        exec {reply}<>"/dev/tcp/${parts[3]}/${parts[5]:-80}" || fail "$url does not answer"
        # In HTTP/1.0, so that the reply comes without chunks.
        printf '%s\r\n' "$method ${parts[6]:-/} HTTP/1.0" "Host: ${parts[2]}" "${sent[@]}" \
            "Content-Length: ${#body}" "" >&"$reply"
        printf '%s' "$body" >&"$reply"
    fi
    read -r _ status _ <&"$reply" || fail "$url does not answer"
    events=
    while IFS= read -r line <&"$reply" && line=${line%$'\r'} && [[ $line ]]; do
        case ${line,,} in
            mcp-session-id:*) read -r session <<<"${line#*:}" ;;
            content-type:*event-stream*) events=1 ;;
            location:*) read -r location <<<"${line#*:}" ;;
        esac
    done
    if [[ $status == 30[78] && ! $4 ]]; then
        [[ $location == /* ]] && location=${parts[1]}://${parts[2]}$location
        http "$method" "$location" "$body" moved
    elif [[ $status != 2* ]]; then
        # The next call opens a new session, in case this one has expired.
        rm -f "$saved"
        fail "$url answered $status: $(head -c 2000 <&"$reply")"
    fi
}

send() {
    case $transport in
        stdio) printf '%s\n' "$1" >&"$requests" ;;
        sse) http POST "$url" "$1" ;;
        *) http POST "$url" "$1" && stream=$reply whole=$((!events)) ;;
    esac
}

ask() {
    local id=perdure-$$-$RANDOM
    send "{\"jsonrpc\":\"2.0\",\"id\":\"$id\",\"method\":\"$1\",\"params\":$2}"
    ((whole)) && answer=$(cat <&"$stream") && return
    while IFS= read -r answer <&"$stream"; do
        [[ $answer == *\"$id\"* ]] || continue
        answer=${answer%$'\r'}
        answer=${answer#data:}
        answer=${answer# }
        return
    done
    fail "$server hung up without a reply. Are the arguments one JSON object?"
}

connect() {
    local line
    if [[ $transport == stdio ]]; then
        coproc (unset LC_ALL && exec "${program[@]}" 2>/dev/null)
        exec {stream}<&"${COPROC[0]}" {requests}>&"${COPROC[1]}" || fail "$server did not start"
        trap "kill $COPROC_PID 2>/dev/null" EXIT
    elif [[ $transport == sse ]]; then
        http GET "$url" && stream=$reply
        while read -r line <&"$stream" && [[ $line != data:* ]]; do :; done
        read -r line <<<"${line#data:}"
        [[ $url =~ ^https?://[^/]+ && $line == /* ]] && line=${BASH_REMATCH[0]}$line
        url=${line%$'\r'}
    elif [[ -s $saved ]]; then
        read -r version session <"$saved"
        return
    fi
    ask initialize '{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"perdure","version":"1"}}'
    [[ $answer =~ \"protocolVersion\":\ *\"([^\"]+) ]] || fail "$server refused: $answer"
    version=${BASH_REMATCH[1]}
    send '{"jsonrpc":"2.0","method":"notifications/initialized"}'
    # A server may keep state in its session, so later calls go on with this one.
    [[ $transport == streamable-http ]] && (umask 0 && echo "$version $session" >"$saved")
}

server=$1 tool=$2 arguments=${3:-"{}"} saved=$here/commands/mcp-$UID-$1
[[ $server && -f $here/servers/$server ]] ||
    fail "usage: mcp SERVER [TOOL [JSON]]. The servers are:" $(ls "$here/servers")
source "$here/servers/$server"
connect
if [[ $tool ]]; then
    ask tools/call "{\"name\":\"$tool\",\"arguments\":${arguments//$'\n'/ }}"
    printf '%s\n' "$answer"
    [[ ! $answer =~ \"isError\":\ *true && $answer == *\"result\"* ]]
else
    params={}
    while ask tools/list "$params" && printf '%s\n' "${answer//$'\n'/ }"; do
        [[ $answer =~ \"nextCursor\":\ *(\"[^\"]+\") ]] || break
        params="{\"cursor\":${BASH_REMATCH[1]}}"
    done
fi
