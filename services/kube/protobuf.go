package kube

import (
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// protobufDecoder keeps its larger buffers from one object to the next, which saves an eighth of a first read.
type protobufDecoder struct {
	object    object
	message   []byte
	endpoints []discoveryv1.Endpoint
}

var protobufDecoders = sync.Pool{New: func() any { return new(protobufDecoder) }}

// decode returns at least the type, also with an error. It looks
// inside only an object of the wanted kind. The result lasts until the next call.
func (d *protobufDecoder) decode(value []byte, wanted kind) (*object, error) {
	d.object = object{Endpoints: d.object.Endpoints[:0]}
	o, envelope := &d.object, runtime.Unknown{Raw: d.message[:0]}
	if envelope.Unmarshal(value) != nil {
		return o, errDamaged
	}
	o.typeName = typeName{envelope.APIVersion, envelope.Kind}
	if k, known := o.known(); !known || k != wanted {
		return o, nil
	}
	if d.message = envelope.Raw; d.fill(wanted) != nil {
		return o, errDamaged
	}
	return o, nil
}

// fill reads every version of a kind with the newest type, since their fields
// have the same numbers.
func (d *protobufDecoder) fill(k kind) (err error) {
	o, message := &d.object, d.message
	var meta *metav1.ObjectMeta
	switch k {
	case kindService:
		var v corev1.Service
		err = v.Unmarshal(message)
		meta, o.Spec.ServiceSpec, o.Status.LoadBalancer = &v.ObjectMeta, v.Spec, v.Status.LoadBalancer
	case kindSlice:
		v := discoveryv1.EndpointSlice{Endpoints: d.endpoints[:0]}
		err = v.Unmarshal(message)
		meta, o.AddressType, o.Ports = &v.ObjectMeta, v.AddressType, v.Ports
		d.endpoints = v.Endpoints
		for _, e := range v.Endpoints {
			o.Endpoints = append(o.Endpoints, sliceEndpoint{Endpoint: e})
		}
	case kindEndpoints:
		var v corev1.Endpoints //nolint:staticcheck // older clusters have nothing else
		err = v.Unmarshal(message)
		meta, o.Subsets = &v.ObjectMeta, v.Subsets
	case kindNode:
		var v corev1.Node
		err = v.Unmarshal(message)
		meta, o.Status.Addresses = &v.ObjectMeta, v.Status.Addresses
	case kindServiceCIDR:
		var v networkingv1.ServiceCIDR
		err = v.Unmarshal(message)
		meta, o.Spec.CIDRs = &v.ObjectMeta, v.Spec.CIDRs
	default:
		var v corev1.RangeAllocation
		err = v.Unmarshal(message)
		meta, o.Range = &v.ObjectMeta, v.Range
	}
	o.Metadata.Name, o.Metadata.UID = meta.Name, string(meta.UID)
	o.Metadata.Labels.ServiceName = meta.Labels[discoveryv1.LabelServiceName]
	o.Metadata.Labels.Zone = meta.Labels[corev1.LabelTopologyZone]
	o.Metadata.Annotations.SourceRanges = meta.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]
	if proxy, ok := meta.Labels[proxyNameLabel]; ok {
		o.Metadata.Labels.ProxyName = &proxy
	}
	if _, ok := meta.Labels[corev1.IsHeadlessService]; ok {
		o.Metadata.Labels.Headless = new(string)
	}
	return err
}
