package inventory

import (
	"context"
	"fmt"
	"hash/maphash"
	"iter"
	"reflect"
	"slices"
	"strconv"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/cleat/cleat/internal/kube"
)

const (
	// pageSize bounds how many whole objects are in memory while a cache fills.
	pageSize = 250
	// indexBuckets leaves a look-up about ten objects to go through at 10,000 volumes.
	indexBuckets = 1024
)

// Meta is what every summary has.
type Meta struct {
	Namespace, Name string
	UID             types.UID
	ResourceVersion string
	Deleting        bool
}

func metaOf(o metav1.Object) Meta {
	return Meta{intern(o.GetNamespace()), o.GetName(), o.GetUID(), o.GetResourceVersion(), o.GetDeletionTimestamp() != nil}
}

// ObjectMeta names the object, which is enough to patch it or to put an Event on it.
func (m Meta) ObjectMeta() metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Name, UID: m.UID, ResourceVersion: m.ResourceVersion}
}

// Summary is what is kept of an object. It is shared, and must not be changed.
type Summary interface{ ObjectMeta() metav1.ObjectMeta }

// item lets an informer hold a summary.
type item[T Summary] struct{ summary T }

func (i *item[T]) GetObjectMeta() metav1.Object     { return new(i.summary.ObjectMeta()) }
func (i *item[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (i *item[T]) DeepCopyObject() runtime.Object   { return i }

// Cache holds a summary of each object of one kind.
type Cache[T Summary] struct {
	informer cache.SharedIndexInformer
	kind     string
	// lastErr is the error of the last list or watch, until a watch succeeds.
	lastErr atomic.Pointer[error]
	// errChanged, if set before the cache runs, is called when Err may have a new answer. No object need change for that.
	errChanged func()
}

// Informer is a Cache of any kind.
type Informer interface {
	// Synced is closed once the cache has been filled.
	Synced() <-chan struct{}
	// Err says why the cache cannot be filled, or that the permission to keep it current is gone.
	Err() error

	run(context.Context)
	kindName() string
}

// IsSynced reports whether a cache has been filled.
func IsSynced(c Informer) bool {
	select {
	case <-c.Synced():
		return true
	default:
		return false
	}
}

// Synced implements Informer.
func (c *Cache[T]) Synced() <-chan struct{} { return c.informer.HasSyncedChecker().Done() }

// Err implements Informer. A filled cache rides out any other error, such as a restart of the API server.
func (c *Cache[T]) Err() error {
	if err := c.lastErr.Load(); err != nil && (apierrors.IsForbidden(*err) || !IsSynced(c)) {
		return fmt.Errorf("watching every %s: %w", c.kind, *err)
	}
	return nil
}

func (c *Cache[T]) setErr(err *error) {
	if c.lastErr.Swap(err) != err && c.errChanged != nil {
		c.errChanged()
	}
}

func (c *Cache[T]) run(ctx context.Context) { c.informer.RunWithContext(ctx) }
func (c *Cache[T]) kindName() string        { return c.kind }

type source[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func newCache[O kube.Object, List runtime.Object, T Summary](api kubernetes.Interface, from source[List], kind O, summarise func(O) T) *Cache[T] {
	return newCacheOfSome(api, from, kind, summarise, func(O) bool { return true })
}

// newCacheOfSome keeps only the objects that are wanted, which must not change in an object's life.
func newCacheOfSome[O kube.Object, List runtime.Object, T Summary](api kubernetes.Interface, from source[List], kind O, summarise func(O) T, wanted func(O) bool) *Cache[T] {
	keep := func(object runtime.Object) bool { return wanted(object.(O)) }
	shrink := func(object runtime.Object) runtime.Object {
		if whole, ok := object.(O); ok {
			return &item[T]{summarise(whole)}
		}
		return object
	}
	c := &Cache[T]{kind: reflect.TypeOf(kind).Elem().Name()}
	c.informer = cache.NewSharedIndexInformer(cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
			return listByPages(ctx, from, keep, shrink)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			all, err := from.Watch(ctx, options)
			if err != nil {
				return nil, err
			}
			c.setErr(nil)
			return filter(all, keep), nil
		},
	}, api), kind, 0, cache.Indexers{})
	utilruntime.Must(c.informer.SetTransform(func(object any) (any, error) { return shrink(object.(runtime.Object)), nil }))
	utilruntime.Must(c.informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, r *cache.Reflector, err error) {
		c.setErr(&err)
		cache.DefaultWatchErrorHandler(ctx, r, err)
	}))
	return c
}

// listByPages serves an API server that cannot stream its lists. An informer's own list would
// hold every whole object at once, which is many times the memory of the summaries.
func listByPages[List runtime.Object](ctx context.Context, from source[List], keep func(runtime.Object) bool, shrink func(runtime.Object) runtime.Object) (runtime.Object, error) {
	all := &internalversion.List{}
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := from.List(ctx, options)
		if err != nil {
			return nil, err
		}
		if err := meta.EachListItem(page, func(object runtime.Object) error {
			if keep(object) {
				all.Items = append(all.Items, shrink(object))
			}
			return nil
		}); err != nil {
			return nil, err
		}
		list, err := meta.ListAccessor(page)
		if err != nil {
			return nil, err
		}
		if options.Continue = list.GetContinue(); options.Continue == "" {
			all.ResourceVersion = list.GetResourceVersion()
			return all, nil
		}
	}
}

// filter is watch.Filter, except that it leaks no goroutine when it is stopped with an event unread.
func filter(all watch.Interface, keep func(runtime.Object) bool) watch.Interface {
	events := make(chan watch.Event)
	kept := watch.NewProxyWatcher(events)
	go func() {
		defer close(events)
		defer all.Stop()
		for source := all.ResultChan(); ; {
			select {
			case <-kept.StopChan():
				return
			case event, open := <-source:
				if !open {
					return
				}
				if event.Type == watch.Bookmark || event.Type == watch.Error || keep(event.Object) {
					select {
					case events <- event:
					case <-kept.StopChan():
					}
				}
			}
		}
	}()
	return kept
}

func unwrap[T Summary](object any) *T {
	if gone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = gone.Obj
	}
	if i, ok := object.(*item[T]); ok {
		return &i.summary
	}
	return nil
}

// Get returns an object's summary, or nil. The namespace is empty for a kind that has none.
func (c *Cache[T]) Get(namespace, name string) *T {
	object, _, _ := c.informer.GetStore().GetByKey(cache.NewObjectName(namespace, name).String())
	return unwrap[T](object)
}

// All yields every summary.
func (c *Cache[T]) All() iter.Seq[*T] { return each[T](c.informer.GetStore().List()) }

func each[T Summary](objects []any) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for _, object := range objects {
			if !yield(unwrap[T](object)) {
				return
			}
		}
	}
}

// index adds an index, before the cache runs, and returns its look-up.
//
// The informer keeps a set for each key, and a set of one is larger than the summary in it. So keys share buckets.
func (c *Cache[T]) index(name string, keys func(*T) []string) func(key string) iter.Seq[*T] {
	seed := maphash.MakeSeed()
	bucket := func(key string) string { return strconv.FormatUint(maphash.String(seed, key)%indexBuckets, 36) }
	utilruntime.Must(c.informer.AddIndexers(cache.Indexers{name: func(object any) (buckets []string, _ error) {
		for _, key := range keys(unwrap[T](object)) {
			buckets = append(buckets, bucket(key))
		}
		return buckets, nil
	}}))
	return func(key string) iter.Seq[*T] {
		objects, _ := c.informer.GetIndexer().ByIndex(name, bucket(key)) // fails only for an unknown index
		return each[T](slices.DeleteFunc(objects, func(object any) bool { return !slices.Contains(keys(unwrap[T](object)), key) }))
	}
}

// Watch calls changed for every object that exists, returns, and goes on calling it for every change until ctx ends.
// before is nil for an object that is new and after for one that is gone. changed must not block.
func (c *Cache[T]) Watch(ctx context.Context, changed func(before, after *T)) {
	handler, err := c.informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(nil, unwrap[T](object)) },
		DeleteFunc: func(object any) { changed(unwrap[T](object), nil) },
		UpdateFunc: func(from, to any) {
			before, after := unwrap[T](from), unwrap[T](to)
			// After a broken watch, an object and its successor of the same name come as one update.
			if (*before).ObjectMeta().UID != (*after).ObjectMeta().UID {
				changed(before, nil)
				before = nil
			}
			changed(before, after)
		},
	})
	if err != nil {
		return // the informer has stopped, with the process
	}
	context.AfterFunc(ctx, func() { _ = c.informer.RemoveEventHandler(handler) })
	cache.WaitFor(ctx, "", handler.HasSyncedChecker())
}
