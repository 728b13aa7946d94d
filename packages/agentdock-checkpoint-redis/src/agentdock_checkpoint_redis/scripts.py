"""Lua for the steps that must be atomic. Each touches the keys of one document, which share a cluster slot.

KEYS[1] is the document's hash, KEYS[2] its log, and KEYS[3] the intent of one write. Times are milliseconds.
A script adds data before it removes any, since a full server refuses only a script's first write.
"""

WRITTEN, REFUSED, NEEDS_ENTRIES = 1, 0, 2
INDEX_ONLY = "index"
"""In place of a ttl, it keeps the body and the expiry as they are."""

_PRELUDE = """
local doc, log, intent = KEYS[1], KEYS[2], KEYS[3]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function field(name) return redis.call('HGET', doc, name) end
local function set(...) redis.call('HSET', doc, ...) end
"""

_VIEW = """
local function view()
  local found = redis.call('HMGET', doc, 'body', 'sort', 'version', 'incarnation', 'length', 'until', 'tags')
  if not found[3] then return {} end
  found[6] = tonumber(found[6]) > now and 1 or 0
  return found
end
"""

_CREATE = """
local function create(version)
  set('incarnation', version, 'version', version, 'body', '', 'tags', '', 'sort', '', 'stamp', '',
      'length', 0, 'token', '', 'until', 0, 'expires', now)
  redis.call('UNLINK', log)
end
"""

# The document and its log expire in the same instant, and never before the lease does.
_SET_EXPIRY = """
local function set_expiry()
  local times = redis.call('HMGET', doc, 'expires', 'until')
  local expires = tonumber(times[1]) and math.max(times[1], times[2])
  for _, key in ipairs({doc, log}) do
    if not expires then redis.call('PERSIST', key)
    elseif expires > now then redis.call('PEXPIREAT', key, expires)
    else redis.call('UNLINK', key) end
  end
end
"""

# Counting subscribers first spares a cluster a broadcast. A user who may not publish can still write.
_ANNOUNCE = """
local function announce()
  local heard = redis.pcall('PUBSUB', 'NUMSUB', KEYS[1], KEYS[1]:match('%S+'))
  for index = 2, #heard, 2 do
    if heard[index] > 0 then redis.pcall('PUBLISH', heard[index - 1], KEYS[1]) end
  end
end
"""

# A write that moves the document in the indexes runs twice: first to leave an intent, then to commit.
# Its stamp is kept as `written`, so that a client which sends it again by itself gets the same answer.
_WRITE = f"""{_ANNOUNCE}
local step, stamp, version, body, tags, sort, ttl = unpack(ARGV, 1, 7)
local old = redis.call('HMGET', doc, 'tags', 'sort', 'stamp', 'written')
if table.remove(old) == stamp then return {{{WRITTEN}}} end
local intended = step == 'commit' and redis.call('EXISTS', intent) == 1
local moves = version ~= '' and (tags ~= old[1] or sort ~= old[2])

local function write(change)
  if moves and tags ~= '' and not intended then
    if step ~= 'commit' then redis.call('SET', intent, 1, 'EX', 60) end
    return {{{NEEDS_ENTRIES}}}
  end
  change()
  set('written', stamp)
  if intended then redis.call('DEL', intent) end
  if moves then set('tags', tags, 'sort', sort, 'stamp', stamp) end
  if version ~= '' and ttl ~= '{INDEX_ONLY}' then
    set('version', version, 'body', body, 'expires', ttl ~= '' and now + ttl or '')
  end
  set_expiry()
  announce()
  return moves and old[1] and {{{WRITTEN}, unpack(old)}} or {{{WRITTEN}}}
end
"""

PUT = f"""{_PRELUDE}{_CREATE}{_SET_EXPIRY}{_WRITE}
local expected = ARGV[8]
if (field('version') or nil) ~= expected then return {{{REFUSED}}} end
return write(function() if not expected then create(version) end end)
"""

APPEND = f"""{_PRELUDE}{_SET_EXPIRY}{_WRITE}
local token, position, release = unpack(ARGV, 8, 10)
local head = redis.call('HMGET', doc, 'token', 'length')
if head[1] ~= token or head[2] ~= position then return {{{REFUSED}}} end
if redis.call('LLEN', log) ~= tonumber(position) then
  return redis.error_reply('ERR The log of this document is missing. Set maxmemory-policy to noeviction.')
end
return write(function()
  for index = 11, #ARGV do redis.call('RPUSH', log, ARGV[index]) end
  set('length', position + #ARGV - 10)
  if release == '1' then set('token', '', 'until', 0) end
end)
"""

DELETE = f"""{_ANNOUNCE}
if KEYS[3] and redis.call('EXISTS', KEYS[3]) == 1 then return {{'', '', ''}} end
local old = redis.call('HMGET', KEYS[1], 'tags', 'sort', 'stamp')
if not old[1] then return {{}} end
for index = 1, #ARGV, 2 do
  if redis.call('HGET', KEYS[1], ARGV[index]) ~= ARGV[index + 1] then return {{}} end
end
redis.call('UNLINK', KEYS[1], KEYS[2])
if KEYS[3] then redis.call('SET', KEYS[3], 1, 'EX', 60) end
announce()
return old
"""

ACQUIRE = f"""{_PRELUDE}{_VIEW}{_CREATE}{_SET_EXPIRY}
local token, ttl = ARGV[1], ARGV[2]
if not field('version') then create(token) end
if tonumber(field('until')) > now and field('token') ~= token then return {{0, now, view()}} end
set('token', token, 'until', now + ttl)
local found = view()
set_expiry()
return {{1, now, found}}
"""

RENEW = f"""{_PRELUDE}{_SET_EXPIRY}
if field('token') ~= ARGV[1] then return 0 end
set('until', now + ARGV[2])
set_expiry()
return 1
"""

RELEASE = f"""{_PRELUDE}{_SET_EXPIRY}{_ANNOUNCE}
if field('token') ~= ARGV[1] then return 0 end
set('token', '', 'until', 0)
set_expiry()
announce()
return 1
"""

GET = f"{_PRELUDE}{_VIEW}return view()"

_STALE = "redis.call('HGET', KEYS[1], 'stamp') ~= ARGV[1] and redis.call('EXISTS', KEYS[3]) == 0 and 1 or 0"
"""Whether an entry's stamp is neither the document's nor able to become it."""

IS_STALE = f"return {{{_STALE}}}"
CHECK_ENTRY = f"{_PRELUDE}{_VIEW}return {{{_STALE}, view()}}"

SORT_KEYS = """
local order, found = ARGV[1], {}
for _, doc in ipairs(KEYS) do
  local fields = redis.call('HMGET', doc, 'tags', 'sort')
  local labels = fields[1] and ' ' .. fields[1]
  for index = 2, #ARGV do
    if labels and not labels:find(ARGV[index], 1, true) then labels = false end
  end
  local sort = labels and fields[2]
  if labels and order ~= '' then
    local _, last = labels:find(order, 1, true)
    sort = last and labels:match('^[^ ]*', last + 1)
  end
  found[#found + 1] = sort or '{'
end
return table.concat(found, ' ')
"""
"""Each document's sort key in the order ARGV[1], or a brace if it lacks that order or a tag in the rest.

Only this script takes several documents, so only a server that isn't sharded runs it.
"""

READ = """
if redis.call('HGET', KEYS[1], 'incarnation') ~= ARGV[1] then return {} end
return redis.call('LRANGE', KEYS[2], ARGV[2], ARGV[3])
"""

NOW = f"{_PRELUDE}return now"

MIGRATE = """
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], ARGV[1]) end
return tonumber(redis.call('GET', KEYS[1]))
"""
