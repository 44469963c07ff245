# sh link-cache.sh READ_ONLY WRITABLE: lets the hubs' libraries find a read-only cache, and download what it lacks.
# They write locks and revisions beside the weights, so large files are linked and small ones copied.
cd "$1" || exit
for cache in huggingface/hub modelscope; do
  [ -d $cache ] || continue
  mkdir -p "$2/$cache"
  cp -rsf --no-preserve=mode "$PWD/$cache/." "$2/$cache"
  find $cache/ -type f -size -64k -exec cp --parents --remove-destination --no-preserve=mode -t "$2" {} +
done
exit 0 # what could not be read is in the log, and must not hold up a model that is elsewhere
